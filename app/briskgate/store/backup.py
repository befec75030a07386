"""Copies history and usage from a store to a file, and from a file to a store of either kind."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, closing
from typing import IO, Literal, NamedTuple, get_args

from briskgate import __version__
from briskgate.errors import StartupError
from briskgate.progress import progress
from briskgate.store.backup_file import VERSION, BackupWriter, Header, History, Usage, read_backup
from briskgate.store.contracts import Archive, Document
from briskgate.store.ledger import Account, Counts, Split

BATCH_RECORDS = 500
BATCH_BYTES = 4 * 2**20
IfPresent = Literal["refuse", "overwrite", "keep"]


class Batch(NamedTuple):
    documents: list[Document]
    counts: Counts


async def back_up(archive: Archive, file: IO[bytes]) -> Counter[str]:
    """Returns how many histories and rows of usage it wrote."""
    tally: Counter[str] = Counter()
    header = Header(VERSION, __version__, int(time.time()))
    with (
        closing(BackupWriter(file, header)) as writer,
        progress("Backing up", None, " records") as bar,
    ):
        totals = await archive.ledger.read()
        tally["usage"] = len(totals)
        _add_usage(writer, totals)
        for day, tenant in dict.fromkeys(account[:2] for account in totals):
            for by in get_args(Split):
                _add_usage(writer, await archive.ledger.shares(day, tenant, by))
        async with aclosing(archive.export()) as documents:
            async for document in documents:
                writer.add(History(*document))
                tally["histories"] += 1
                bar.update()
        writer.finish()
    return tally


def _add_usage(writer: BackupWriter, usage: Counts) -> None:
    for (day, tenant, model, by, who), counts in usage.items():
        writer.add(Usage(day, tenant, model, dict(counts), by, who))


async def require_successor(archive: Archive, older: IO[bytes], histories: int) -> None:
    """Refuses to let a new backup, of so many histories, replace one of a store that has gone.

    Histories come and go, but a count of requests never falls. So a store that has fewer than
    the older backup is another store, or has lost its data. Without counts, it has to share a
    history with the backup.
    """
    counts = await archive.ledger.read()
    rows = 0
    lost_rows = 0
    unexpired = 0
    shared = 0
    try:
        for batch in _batches(older, "Comparing", Counter()):
            totals = {account: each for account, each in batch.counts.items() if account.is_total}
            rows += len(totals)
            lost_rows += sum(
                counts.get(account, Counter())["requests"] < each["requests"]
                for account, each in totals.items()
            )
            unexpired += len(batch.documents)
            shared += len(await archive.existing([each.key for each in batch.documents]))
    except StartupError as error:  # it is no whole backup, so nearly any is better
        if not (histories or counts):
            raise StartupError(f"{error} The store is empty, so the file is kept.") from None
    if lost_rows or (unexpired and not (histories if rows else shared)):
        raise StartupError(
            f"The store lacks {unexpired - shared:,} of the {unexpired:,} histories and "
            f"{lost_rows:,} of the {rows:,} rows of usage in {older.name}, so it is another store, "
            "or has lost its data. That backup is kept. Check --config, --data-dir, --redis-url "
            "and --redis-prefix, or write to another file."
        )


async def restore(archive: Archive, file: IO[bytes], if_present: IfPresent) -> Counter[str]:
    """The file is read twice, so that nothing changes unless all of it can be restored."""
    accounts = (await archive.ledger.read()).keys()
    histories = 0
    rows = 0
    for documents, counts in _batches(file, "Checking", Counter()):
        histories += len(await archive.existing([each.key for each in documents]))
        rows += len(counts.keys() & accounts)
    if (histories or rows) and if_present == "refuse":
        raise StartupError(
            f"The store already has {histories:,} of this backup's histories and {rows:,} of its "
            "rows of usage. Nothing has changed. Add --overwrite to replace those, or "
            "--keep-existing."
        )

    tally: Counter[str] = Counter()
    for documents, counts in _batches(file, "Restoring", tally):
        if if_present == "keep":
            present = set(await archive.existing([each.key for each in documents]))
            tally["kept"] += len(present) + len(counts.keys() & accounts)
            documents = [each for each in documents if each.key not in present]
            counts = {key: each for key, each in counts.items() if key.total not in accounts}
        await archive.replace(documents)
        await archive.ledger.replace(counts)
        tally.update(histories=len(documents), usage=sum(each.is_total for each in counts))
    return tally


def _batches(file: IO[bytes], description: str, tally: Counter[str]) -> Iterator[Batch]:
    """Histories that have expired are counted in `tally`, and left out."""
    total = file.seek(0, 2)
    file.seek(0)
    batch = Batch([], {})
    size = 0
    with progress(description, total, "B") as bar:
        for record in read_backup(file):
            if isinstance(record, Usage):
                account = Account(record.day, record.tenant, record.model, record.by, record.who)
                batch.counts[account] = Counter(record.counts)
            elif record.expires and record.expires <= time.time():
                tally["expired"] += 1
            else:
                batch.documents.append(Document(record.key, record.expires, record.fields))
                size += sum(map(len, record.fields.values()))
            if size > BATCH_BYTES or len(batch.documents) + len(batch.counts) == BATCH_RECORDS:
                yield batch
                batch = Batch([], {})
                size = 0
                bar.update(file.tell() - bar.n)
        yield batch
        bar.update(total - bar.n)
