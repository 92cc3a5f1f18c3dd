"""Arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

JobFile = Annotated[str, Argument(metavar="JOB", help="The job file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the job.", show_default=False),
]
Out = Annotated[str, Option("--out", metavar="DIR", help="A new folder or URI for the results.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
ClusterAddress = Annotated[
    str | None,
    Option(
        "--address",
        metavar="ADDRESS",
        help="On a node of a Ray cluster: `auto` or host:port. Default: an embedded Ray.",
    ),
]
DashboardAddress = Annotated[
    str | None,
    Option(
        "--address",
        metavar="URL",
        help="The cluster's dashboard. Default: RAY_API_SERVER_ADDRESS or RAY_ADDRESS.",
    ),
]
JobId = Annotated[str, Argument(metavar="ID", help="As `submit` printed it.", show_default=False)]
Data = Annotated[
    str | None,
    Option(
        "--data",
        metavar="PATH",
        help="Some of the model's inputs, with or without labels. A language model needs none.",
    ),
]
Within = Annotated[
    str | None,
    Option(metavar="LOSS", help="The fastest model that loses at most this. Default goal: 1%."),
]
Speedup = Annotated[
    str | None, Option(metavar="FACTOR", help="The best model that is so many times as fast.")
]
Size = Annotated[
    str | None, Option(metavar="BYTES", help="The best model whose file is this small: 100MB.")
]
To = Annotated[
    str | None,
    Option(metavar="FORMAT", help="onnx, hf, gguf or pt2. Default: onnx; hf for a language model."),
]
Effort = Annotated[str | None, Option(metavar="LEVEL", help="quick, standard or thorough.")]
