"""Guesses that a reply goes on as the same tenant's earlier replies mostly did."""

import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple

from briskgate.engine.drafts.proposer import Guess, HitRate
from briskgate.protocol import DraftSource

CONTEXT_LENGTHS = (10, 6, 4, 3, 2, 1)
SLOT = struct.Struct("<HIBB")  # a check on the context's hash, then a Tally
FIRST_SLOTS = 2**16  # at least
MOST_FULL = 0.05  # while the table can still grow
MOST_VOTES = 8  # which bounds how long an outdated answer holds its slot
LEARNING_RATE = 0.03


class Tally(NamedTuple):
    """Boyer and Moore's majority vote on what follows one context."""

    token: int
    lead: int  # its votes, less those against it
    votes: int  # in all


class ReplyIndex:
    """One tenant's: a hash table of at most `size` bytes, in which a new context replaces whichever
    had its slot. So a look-up is always one probe, and what is no longer said fades out."""

    def __init__(self, size: int) -> None:
        most_slots = max(1, size // SLOT.size)
        self._doublings_left = (most_slots // (2 * FIRST_SLOTS)).bit_length()
        self._slots = most_slots >> self._doublings_left
        self._contexts = 0  # ever added
        # The system gives its pages memory only once they are written.
        self._table = mmap.mmap(-1, most_slots * SLOT.size, mmap.MAP_PRIVATE)
        self._rates: dict[tuple[int, int, int, bool], HitRate] = {}

    @property
    def size(self) -> int:
        """The bytes that it has grown to."""
        return self._slots * SLOT.size

    @property
    def is_erased(self) -> bool:
        return self._table.closed

    def erase(self) -> None:
        """For good, so that no reply that began before can add to it."""
        self._table.close()

    def add(self, tail: tuple[int, ...], token: int) -> None:
        """`token` followed `tail`."""
        for _, offset, check, tally in self._look_up(tail):
            leader, lead, votes = tally or (token, 0, 0)
            if leader == token or not lead:
                leader = token
                lead = min(lead + 1, MOST_VOTES)
            else:
                lead -= 1
            SLOT.pack_into(self._table, offset, check, leader, lead, min(votes + 1, MOST_VOTES))
            self._contexts += not tally
        if self._doublings_left and self._contexts > self._slots * MOST_FULL:
            self._double()

    def guesses(self, tail: tuple[int, ...]) -> list[Guess]:
        """What followed the longest known context, and then the first other token that followed a
        shorter one."""
        found: list[Guess] = []
        for length, _, _, tally in self._look_up(tail):
            if tally and not (found and found[0].token == tally.token):
                found.append(Guess(tally.token, self._rate(length, tally, is_second=bool(found))))
                if len(found) == 2:
                    break
        return found

    def _double(self) -> None:
        """A context now belongs in its old slot, or in the same place of the new half. So both get
        a copy, and the wrong one is overwritten in time like any other that is never asked for."""
        used = self._slots * SLOT.size
        self._table.move(used, 0, used)
        self._slots *= 2
        self._doublings_left -= 1

    def _look_up(self, tail: tuple[int, ...]) -> Iterator[tuple[int, int, int, Tally | None]]:
        """For each context that ends `tail`: its length, slot offset, check and tally."""
        for length in CONTEXT_LENGTHS:
            if length <= len(tail):
                code = hash(tail[-length:])
                offset = code % self._slots * SLOT.size
                check = code >> 48 & 0xFFFF
                stored, token, lead, votes = SLOT.unpack_from(self._table, offset)
                is_known = votes and stored == check
                yield length, offset, check, Tally(token, lead, votes) if is_known else None

    def _rate(self, length: int, tally: Tally, *, is_second: bool) -> HitRate:
        kind = (length, tally.lead.bit_length(), (tally.votes - tally.lead).bit_length(), is_second)
        if kind not in self._rates:
            # The leader's share of the votes, with imagined ones against it for a short context.
            share = (tally.votes + tally.lead) / 2 / (tally.votes + 0.5 + 3 / length)
            self._rates[kind] = HitRate(share / 4 if is_second else share, LEARNING_RATE)
        return self._rates[kind]


class ReplyProposer:
    source: DraftSource = "replies"

    def __init__(self, index: ReplyIndex, tokens: list[int], *, may_add: bool) -> None:
        self._index = index
        self._tail = tuple(tokens[-CONTEXT_LENGTHS[0] :])
        self._may_add = may_add

    def propose(self, guessed: list[int]) -> list[Guess]:
        return [] if self._index.is_erased else self._index.guesses((*self._tail, *guessed))

    def observe(self, token: int) -> None:
        if self._may_add and not self._index.is_erased:
            self._index.add(self._tail, token)
        self._tail = (*self._tail[1 - CONTEXT_LENGTHS[0] :], token)
