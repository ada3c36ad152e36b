"""The command line."""

import argparse
import os
import signal
import sys
from datetime import datetime
from pathlib import Path

from .encoder import Encoder
from .errors import InputError
from .folder import Folder
from .query import Server


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="moiety-tokenize",
        description="Turns documents into PREFIX.bin and PREFIX.idx, in Megatron's format, and "
        "conversations, pairs and rows with prompts, media or labels into PREFIX.jsonl, with ids "
        "in place of their strings. WebDataset shards become PREFIX.tar.",
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="files or patterns: text, JSON or tar, each perhaps compressed; Parquet or Arrow",
    )
    add("--tokenizer", type=Path, required=True, help="a tokenizer.json, or its folder")
    add("--output", type=Path, metavar="PREFIX", help="where to write")
    add("--text-field", metavar="KEY", help="of a document or an answer (text)")
    add("--prompt-field", metavar="KEY", help="of a prompt; '' for none (prompt)")
    add("--lines", action="store_true", help="each line of a text file is a document")
    add(
        "--rows",
        action=argparse.BooleanOptionalAction,
        help="keep documents apart as rows, with their media, labels and actions (if any has one)",
    )
    add(
        "--end-token",
        metavar="TOKEN",
        help="ends each document or answer; '' for none (the tokenizer's own)",
    )
    add(
        "--date",
        type=datetime.fromisoformat,
        default=datetime.now(),
        metavar="YYYY-MM-DD",
        help="what a chat template takes for today (today)",
    )
    add("--type", choices=["uint16", "int32"], help="of the ids (the smaller that holds them all)")
    add("--workers", type=int, metavar="N", help="processes (one for each core)")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--query", action="store_true", help="answer the requests of the program moiety")
    arguments = parser.parse_intermixed_args()
    if not arguments.query and (not arguments.inputs or arguments.output is None):
        parser.error("give at least one INPUT, and --output")
    if arguments.workers is not None and arguments.workers < 1:
        parser.error("--workers must be at least 1")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    encoder = Encoder(Folder(arguments.tokenizer), arguments.end_token)
    if arguments.query:
        Server(encoder, arguments.date).serve()
        return
    # A query need not wait for these to load.
    from .convert import convert
    from .inputs import Layout, expand
    from .outputs import Output, id_type
    from .template_sources import has_template

    if encoder.end_token is None and arguments.end_token is None:
        raise InputError(
            f"cannot tell which token of {arguments.tokenizer} ends a document. "
            "Give --end-token TOKEN, or --end-token '' for none"
        )
    inputs = expand(arguments.inputs)
    output = Output(
        arguments.output, id_type(arguments.type, encoder.vocabulary), arguments.force, inputs
    )
    layout = Layout(
        text_field="text" if arguments.text_field is None else arguments.text_field,
        prompt_field="prompt" if arguments.prompt_field is None else arguments.prompt_field,
        is_usual=arguments.text_field is None and arguments.prompt_field is None,
        has_template=has_template(encoder.folder),
        lines=arguments.lines,
        rows=arguments.rows,
        now=arguments.date,
    )
    workers = arguments.workers or len(os.sched_getaffinity(0))
    line, notes = convert(inputs, layout, encoder, output, workers)
    for note in notes:
        print(f"moiety-tokenize: note: {note}", file=sys.stderr)
    print(line)


def main() -> None:
    # Each worker is a process, with a core of its own.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # pyarrow loads NumPy, if that is installed
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(parse_arguments())
    except (InputError, OSError) as error:
        print(f"moiety-tokenize: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("moiety-tokenize: stopped, and wrote nothing", file=sys.stderr)
        sys.exit(1)
