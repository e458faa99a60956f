"""The user's files as text, and the comments and literals in that text.

A file's encoding is a guess, and a wrong guess may garble comments but never the code. Every pattern here takes
time in proportion to the text, even where a comment or a literal is never closed.
"""

import re

from cudrv._signals import reraise_if_signalled, tolerating

LIMIT = 64 << 20  # bytes in a file, or characters in a source that is given as text

# These are for re.VERBOSE and re.DOTALL. Whatever is never closed runs to the end of its line or of the text.
_BLOCK_OR_LITERAL = r"""
    /\*.*?(?:\*/|\Z)
  | R"(?P<fence>[^\s()\\]{0,16})\(.*?(?:\)(?P=fence)"|\Z)
  | "(?:\\.|[^"\\\n])*+"? | '(?:\\.[0-9a-fA-F]*+|[^'\\\n])'
"""
COMMENT_OR_LITERAL = rf"//(?:\\\n|[^\n])*+ | {_BLOCK_OR_LITERAL}"

# In Shift JIS, Big5 and GBK a character's second byte can be that of a backslash. Compilers allow blanks after it.
_FALSE_SPLICE = r"(?<=[^\x00-\x7f])\\++[ \t\f\v]*+(?=\n)"

# Each of these reads ASCII as ASCII. Others, such as EBCDIC and Shift JIS 2004, would change the code's characters.
_NARROW = ["utf_8", "cp1252", "cp1251", "cp932", "euc_jp", "gb18030", "cp950", "cp949", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def _decode(data: bytes) -> str:
    wide = b"\0" in data  # in a wide encoding, every ASCII character has such a byte
    if not wide:
        # Importing charset-normalizer would cost a warm start 16 ms, and valid UTF-8 leaves nothing to guess.
        with tolerating(UnicodeDecodeError):
            return data.decode()
    from charset_normalizer import from_bytes

    # Code looks like noise beside prose, so no reading is ruled out for its noise. Latin-1 then always fits.
    return str(from_bytes(data, cp_isolation=_NARROW + _WIDE * wide, threshold=float("inf")).best())


def _without_false_splices(text: str) -> str:
    """Drops the backslash that ends a `//` comment directly after a non-ASCII character."""
    if text.isascii() or not re.search(_FALSE_SPLICE, text):
        return text
    comment = rf"(?P<comment>//(?:(?!{_FALSE_SPLICE})(?:\\[ \t\f\v]*+\n|[^\n]))*+)(?:{_FALSE_SPLICE})?"
    tokens = re.compile(f"{comment} | {_BLOCK_OR_LITERAL}", re.VERBOSE | re.DOTALL)
    return tokens.sub(lambda match: match["comment"] or match[0], text)


def _plain_lines(text: str) -> str:
    """Give the text plain line ends, and drop a byte-order mark or a DOS end-of-file mark."""
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _check_size(size: int, label: str) -> None:
    if size > LIMIT:
        raise ValueError(
            f"{label} is larger than {LIMIT >> 20} MiB, the limit for a source or a header. "
            "If it holds data, pass that to the kernel as an array."
        )


def tidy(text: str, label: str) -> str:
    """`text` as a compiler should see it: with plain line ends, and no byte-order mark or DOS end-of-file mark."""
    _check_size(len(text), label)
    if "\0" in text:
        raise ValueError(f"{label} holds NUL characters, so it is not CUDA C++ text.")
    return _without_false_splices(_plain_lines(text))


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(LIMIT + 1)
    _check_size(len(data), path)
    return data


def read(path: str) -> str:
    """The text of a source or a header, however an editor saved it."""
    return tidy(_decode(_contents(path)), path)


def swallowed_line(path: str) -> int | None:
    """The number of the first line that a compiler which decodes nothing would wrongly join to a comment, if any."""
    data = _contents(path)
    with tolerating(UnicodeDecodeError):
        data.decode()
        return None  # in UTF-8, every such byte is a real backslash
    undecoded = _plain_lines(data.decode("latin-1"))
    pairs = zip(undecoded.split("\n"), tidy(undecoded, path).split("\n"), strict=False)
    return next((number + 1 for number, (raw, tidied) in enumerate(pairs, 1) if raw != tidied), None)


def reads_as(path: str, text: str) -> bool:
    """Whether a compiler that opens the file itself, and decodes nothing, finds the same code as in `text`."""
    try:
        data = _contents(path)
    except (OSError, ValueError) as error:
        reraise_if_signalled(error)
        return False
    undecoded = _plain_lines(data.decode("latin-1"))
    return b"\0" not in data and not re.search(_FALSE_SPLICE, undecoded) and tidy(_decode(data), path) == text
