"""Follows a reply through its outline. A worker does, to hold the model to it, and the gateway
does again, to read the reply."""

from typing import NamedTuple

from briskgate.protocol import Heading, Outline, SectionKind


class Place(NamedTuple):
    outline: Outline
    name: str  # of its section
    begun: tuple[int, ...] = ()  # the tokens of a heading that is not yet whole
    heading: tuple[int, ...] = ()  # those of one that the last token made whole

    @property
    def kind(self) -> SectionKind:
        return self.outline.sections[self.name].kind

    @property
    def content(self) -> "Place | None":
        """Where a token that is in no heading would go. None if only a heading's may come."""
        if self.begun:
            return None
        if self.kind != "heading":
            return Place(self.outline, self.name)
        unheaded = (each.section for each in self._headings if not each.tokens)
        return next((Place(self.outline, name) for name in unheaded), None)

    @property
    def heading_tokens(self) -> list[int]:
        """Those that would begin a heading, or go on with one."""
        at = len(self.begun)
        going_on = (each.tokens for each in self._headings if each.tokens[:at] == self.begun)
        return [tokens[at] for tokens in going_on if tokens]

    def after(self, token: int) -> "Place | None":
        """None if the outline has no place for the token."""
        if token in self.heading_tokens:
            tokens = (*self.begun, token)
            for each in self._headings:
                if each.tokens == tokens:
                    return Place(self.outline, each.section, heading=tokens)
            return Place(self.outline, self.name, begun=tokens)
        place = self.content
        is_stray = token in self.outline.markers and not (place and place.has_grammar)
        return None if is_stray else place

    @property
    def has_grammar(self) -> bool:
        return self.kind in ("format", "calls")

    @property
    def _headings(self) -> list[Heading]:
        return self.outline.sections[self.name].headings
