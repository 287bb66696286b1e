"""Each session has one owner, which feeds its queue with facts and carries out the effects."""
