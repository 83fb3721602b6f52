"""An XML document parsed within the limits, with line numbers for error messages."""

from functools import cached_property
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser
from xml.parsers import expat

from gmv_graphdb.errors import Error, InvalidInput
from gmv_graphdb.files import limits

_BLOCK_BYTES = 1 << 16


class _DoctypeRejectingBuilder(TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise InvalidInput("it has a DOCTYPE, whose entities could expand without bound. Remove it.")


class XmlDocument:
    """The element tree of `content`. `namespace` is the prefix of the root's tag: `{uri}`, or empty."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.root = _parse_xml(content)
        self.namespace = self.root.tag[: self.root.tag.find("}") + 1]
        level = [self.root]
        for _ in range(limits.MAX_NESTING):
            level = [child for element in level for child in element]
        if level:
            raise InvalidInput(f"its elements nest deeper than the limit of {limits.MAX_NESTING}.")

    def make_error(self, element: Element, message: str) -> Error:
        """Return an error with `message`, preceded by the number of the line on which `element` starts."""
        return InvalidInput(f"line {self._line_numbers[element]:,}: {message}")

    @cached_property
    def _line_numbers(self) -> dict[Element, int]:
        # ElementTree keeps no line numbers. A second pass makes only invalid files pay for them.
        line_numbers: list[int] = []
        parser = expat.ParserCreate()
        parser.StartElementHandler = lambda *_: line_numbers.append(parser.CurrentLineNumber)
        parser.Parse(self._content, True)
        return dict(zip(self.root.iter(), line_numbers, strict=True))


def _parse_xml(content: bytes) -> Element:
    parser = XMLParser(target=_DoctypeRejectingBuilder())
    try:
        # The parser propagates the builder's error only between blocks.
        for start in range(0, len(content), _BLOCK_BYTES):
            parser.feed(content[start : start + _BLOCK_BYTES])
        return parser.close()
    except ParseError as error:
        raise InvalidInput(
            f"line {error.position[0]:,} is not well-formed XML: {expat.ErrorString(error.code)}. "
            "Check that the file is complete, or export it again."
        ) from error
    except (LookupError, ValueError) as error:
        raise InvalidInput("line 1 declares an unsupported encoding. Save the file as UTF-8.") from error
