"""Reads a stored transcript whole."""


async def pages_of(store, session):
    pages, after = [], 0
    while (page := await store.transcript(session, after)).items:
        pages.append(list(page.items.values()))
        after = max(page.items)
    return pages


async def transcript_of(store, session):
    return [item for page in await pages_of(store, session) for item in page]
