"""Turns a reply's tokens into text, reasoning and tool calls as they arrive. This code runs for every token.

`stream.py` decodes each token and passes its text to a parser, if there is one, and then through `stops.py`. The
parsers are in `text/tools/`. Each reads from a `Scanner` (`scanner.py`), which pauses it until more text has come, and
writes to a `ReplyWriter` (`writer.py`).
"""
