"""Wipes what SQLite leaves of deleted rows, even with `secure_delete`.

The log keeps earlier versions of pages. And when rows move to another page, their old bytes stay in
the gap between the first page's cell pointers and its cells. `VACUUM` would clear both, but holds
up every commit while it rewrites the whole database. So the gaps are zeroed here, a few pages at a
time. SQLite never reads them: see "B-tree Pages" in its description of the file format.
"""

import os
import struct
from sqlite3 import Connection

from harness.errors import StoreError
from harness.store.sqlite.directory import OpenFiles

STEP_BYTES = 8 * 1024 * 1024
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By the first byte of a B-tree page."""
_MAX_PAGES = 1 << 25
"""Any other page begins with a page number, and below this its first byte is none of those."""


def wipe(db: Connection, files: OpenFiles, start: int) -> bool:
    """Empty the log, and wipe one step's pages. False if another connection is in the way."""
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    db.execute("BEGIN IMMEDIATE")
    with db:
        # With the write lock and an empty log, the file is current and nobody changes it.
        if os.stat(files.log).st_size:
            return False
        query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_auto_vacuum"
        [(page_bytes, page_count, has_pointer_maps)] = db.execute(query).fetchall()
        if has_pointer_maps or page_count >= _MAX_PAGES:
            raise StoreError("deleted text cannot be wiped from this database; run VACUUM on it")
        _zero_gaps(files.descriptor, start, page_bytes)
    db.execute("PRAGMA shrink_memory")  # A cached page would bring its old gap back.
    return True


def _zero_gaps(file: int, start: int, page_bytes: int) -> None:
    pages = os.pread(file, STEP_BYTES, start)
    for page in range(0, len(pages), page_bytes):
        # The first page begins with the file's own header, and so is passed over.
        if pages[page] in _HEADER_BYTES:
            cells, first_cell = struct.unpack_from(">HH", pages, page + 3)
            begin = page + _HEADER_BYTES[pages[page]] + 2 * cells
            zeros = bytes(max(0, page + min(first_cell or 65536, page_bytes) - begin))
            if not pages.startswith(zeros, begin):
                os.pwrite(file, zeros, start + begin)
    os.fsync(file)
