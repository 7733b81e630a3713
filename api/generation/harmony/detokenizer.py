"""Turns the ids of an answer in harmony into its content, its reasoning and its calls, as they arrive."""

from collections.abc import Callable

from logitrt.api.generation.calls.reader import Call
from logitrt.api.generation.detokenizer import Detokenizer
from logitrt.api.generation.harmony.channels import (
    CHANNEL,
    FUNCTIONS,
    MESSAGE,
    MESSAGE_ENDS,
    START,
    Channels,
    Header,
    read_header,
    text_after_channel,
)
from logitrt.api.generation.stop_strings import StopStrings

_RECIPIENT_TAG = b"to="
_MAX_UNDECIDED_TOKENS = 8


class _Bodies:
    """The bodies of one kind of message, joined by line breaks."""

    def __init__(self) -> None:
        self.finished = ""
        self.current: Detokenizer | None = None

    @property
    def text(self) -> str:
        return self._then(self.current.text) if self.current else self.finished

    @property
    def stable_length(self) -> int:
        length = self.current.stable_length if self.current else 0
        if length and self.finished:
            return len(self.finished) + 1 + length
        return len(self.finished) + length

    def add(self, body: str) -> None:
        self.finished = self._then(body)
        self.current = None

    def _then(self, body: str) -> str:
        return f"{self.finished}\n{body}" if self.finished and body else self.finished + body


class ChannelDetokenizer:
    """Stands in for a `Detokenizer`. Its `text` is the content: the final message, and any commentary for the user.

    Only a marker's own token is a marker, so a body may spell one out. Stop strings are sought in each body, and never
    in a header.
    """

    def __init__(
        self,
        channels: Channels,
        stop_strings: StopStrings | None,
        new_body: Callable[[], Detokenizer],
        read_call: Callable[[str, str], Call | None],
    ) -> None:
        """`read_call` takes a function's name and its arguments."""
        self._markers = channels.markers
        self._vocabulary = channels.vocabulary
        self._stop_strings = stop_strings
        self._new_body = new_body
        self._read_call = read_call
        self._content = _Bodies()
        self.reasoning = _Bodies()
        self.calls: list[Call] = []
        self.matched_stop: str | None = None

        self._header_bytes = bytearray((channels.opening.header or "").encode())
        self._undecided: list[int] = []  # tokens outside any message, which may yet begin a header
        self._header = Header()
        self._body: Detokenizer | None = None
        if channels.opening.body:
            self._open_body(channels.opening.body)

    @property
    def text(self) -> str:
        return self._content.text

    @property
    def stable_length(self) -> int:
        return self._content.stable_length

    def add_token(self, token: int, may_stop: bool = True) -> None:
        if marker := self._markers.get(token):
            self._add_marker(marker)
            if may_stop and self._stop_strings and marker in self._stop_strings:
                self.matched_stop = marker
        elif self._body:
            self._body.add_token(token, may_stop)
            self.matched_stop = self._body.matched_stop
        elif self._header_bytes:
            self._header_bytes += self._vocabulary.bytes_of(token)
        else:
            self._add_undecided(token, may_stop)

    def add_stop_token(self, token: int, is_in_text: bool) -> None:
        if marker := self._markers.get(token):
            self._add_marker(marker)
        elif self._body:
            self._body.add_stop_token(token, is_in_text)
            self.matched_stop = self._body.matched_stop

    def finish(self) -> None:
        self._close_body(is_complete=False)

    def _add_marker(self, marker: str) -> None:
        if marker in MESSAGE_ENDS:
            self._end_message()
            return
        if marker in (START, CHANNEL):  # a model may leave out the end of the message before
            self._close_body(is_complete=True)
        if self._body:
            return
        if marker == START:
            self._header_bytes.clear()
        self._undecided.clear()
        if marker == MESSAGE:
            self._open_body(read_header(self._take_header()))
        else:
            self._header_bytes += marker.encode()

    def _add_undecided(self, token: int, may_stop: bool) -> None:
        """Text that starts no header is content, so the answer of a model that ignores the format is not lost."""
        self._undecided.append(token)
        start = self._vocabulary.joined_bytes(self._undecided).lstrip()
        if start.startswith(_RECIPIENT_TAG):
            self._header_bytes += start
            self._undecided.clear()
        elif not _RECIPIENT_TAG.startswith(start) or len(self._undecided) == _MAX_UNDECIDED_TOKENS:
            self._open_undecided(may_stop)

    def _open_undecided(self, may_stop: bool) -> None:
        tokens = self._undecided
        self._undecided = []
        self._open_body(Header())
        for token in tokens:
            if self.matched_stop is None:
                self.add_token(token, may_stop)

    def _take_header(self) -> str:
        text = self._header_bytes.decode(errors="replace")
        self._header_bytes.clear()
        return text

    def _open_body(self, header: Header) -> None:
        self._header = header
        self._body = self._new_body()
        if header.recipient is None:
            self._bodies_for(header).current = self._body

    def _bodies_for(self, header: Header) -> _Bodies:
        return self.reasoning if header.is_analysis else self._content

    def _end_message(self) -> None:
        if self._undecided:
            self._open_undecided(may_stop=False)
        if self._header_bytes:  # the model left out <|message|>, so its text is in the header
            written = self._take_header()
            self._bodies_for(read_header(written)).add(text_after_channel(written).strip())
        self._close_body(is_complete=True)

    def _close_body(self, is_complete: bool) -> None:
        if self._body is None:
            return
        self._body.finish()
        text = self._body.text
        self._body = None
        if recipient := self._header.recipient:
            arguments = "{}" if is_complete and not text.strip() else text
            if call := self._read_call(recipient.removeprefix(FUNCTIONS), arguments):
                self.calls.append(call)
                return
            text = f"to={recipient} {text}"
        self._bodies_for(self._header).add(text)
