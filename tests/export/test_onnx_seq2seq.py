"""Models that generate, as an encoder and a decoder with a cache, judged in ONNX Runtime."""

from collections import Counter

import onnx
import pytest
import torch
import transformers
from building import build, evaluator_of, space_of
from tiny_speech import save_whisper, write_clips
from torch.utils.data import StackDataset

import automl
from automl.api.arguments import gather_inputs
from automl.commands.prepare import prepare
from automl.export.format import ExportSource
from automl.export.onnx_seq2seq import DECODER, ENCODER
from automl.export.registry import format_named
from automl.export.shaping import shaped_space
from automl.latency.profiling import plan_profile
from automl.models.seq2seq import Greedy
from automl.runs.result import RunResult
from automl.searching.progress import ProgressTracker
from automl.task.generation import Generation

pytestmark = pytest.mark.slow


def translator(kind, words=50):
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 3}
        config = transformers.T5Config(vocab_size=words, decoder_start_token_id=0, **sizes)
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sizes.items()}
        config = transformers.BartConfig(vocab_size=50, d_model=16, init_std=0.3, **sizes)
    ids = torch.randint(3, 50, (2, 48, 8))
    data = StackDataset(input_ids=ids[0], attention_mask=torch.ones_like(ids[0]), labels=ids[1])
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), data


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_files_write_what_generate_does_at_any_length_and_batch_size(tmp_path, kind):
    evaluator = evaluator_of(*translator(kind))
    workload = evaluator.workload
    assert workload.objective.metric.name == "token error rate"
    values = [s.full - 1 if s.name.endswith(":heads") else s.full for s in workload.space.slots]
    model, _ = build(evaluator, values if kind == "t5" else workload.space.full_values, "cached")
    source = ExportSource(model, workload.space.layers, workload.example, workload.job.export)
    format_named("onnx").write(source, tmp_path)
    runner = format_named("onnx").open(tmp_path, torch.device("cpu"), 1)
    inputs = {
        "input_ids": torch.randint(3, 50, (3, 13)),
        "attention_mask": torch.ones(3, 13).long(),
    }
    inputs["attention_mask"][1, 6:] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "forced_eos_token_id": None}
    wanted = model.generate(**inputs, max_new_tokens=12, use_cache=True, **options)
    step = runner.steps(inputs)
    for tokens, logits in zip(wanted.sequences.T, wanted.logits, strict=False):
        torch.testing.assert_close(step(tokens), logits, atol=1e-3, rtol=1e-3)
    written = Greedy.of(model)(runner.steps(inputs), wanted.sequences[:, 0], 13)
    assert written == [
        row[: len(own)].tolist() for row, own in zip(wanted.sequences, written, strict=True)
    ]


def test_a_size_counts_the_embedding_that_is_in_both_files():
    def predicted(words):
        model, data = translator("t5", words)
        sections = {"budget": {"bytes": 0.9}, "export": {"formats": ["onnx"]}}
        _, task, job = space_of(model, data, compress=["bits"], **sections)
        return shaped_space(job, task).original["bytes"]

    assert predicted(1050) - predicted(50) == pytest.approx(2 * 1000 * 32 * 4)


def test_a_speed_goal_is_planned_on_a_pass_that_is_like_generating(tmp_path):
    model, clips = save_whisper(tmp_path / "whisper"), write_clips(tmp_path / "clips", range(12))
    inputs = gather_inputs(model, clips, {"budget": {"within": 0.01}, "effort": "quick"}, ())
    job, task, space = prepare(inputs, ProgressTracker())
    assert (job.budget.latency, job.bits.activations) == (1.0, "dynamic")
    assert {"bits", "channels"} <= set(job.compress)
    assert task.typical_input(job).inputs["decoder_input_ids"].shape[1] == 24
    assert "proj_out" in plan_profile(job, task, space).table["layers"]


def test_the_decoders_attention_is_not_removed():
    _, task, job = space_of(*translator("t5"), compress=["depth"], export={"formats": ["onnx"]})
    slots = shaped_space(job, task).slots
    kept = [slot for slot in slots if "cache" in (slot.frozen or "")]
    assert kept
    assert all(slot.name.startswith("decoder") for slot in kept)
    assert any(slot.frozen is None for slot in slots)


@pytest.mark.parametrize(
    ("wanted", "written", "edits"),
    [
        ([1, 2, 3], [1, 2, 3], 0),
        ([1, 2, 3], [], 3),
        ([], [4], 1),
        ([1, 2, 3, 4], [5, 5, 1, 3, 6], 4),
    ],
)
def test_edits_are_the_levenshtein_distance(wanted, written, edits):
    assert Generation(9)._edits(wanted, written) == edits


def test_whisper_in_int8_is_scored_and_timed_on_whole_generations(tmp_path):
    job = {
        "data": write_clips(tmp_path / "clips", range(20)),
        "compress": ["bits"],
        "bits": {"activations": "dynamic", "min": 8},
        "budget": {"bits": 8},
        "export": {"formats": ["onnx"]},
        "effort": "quick",
    }
    automl.apply(save_whisper(tmp_path / "whisper"), "uniform", out=tmp_path / "run", **job)
    folder = tmp_path / "run" / "model"
    result = RunResult.parse((tmp_path / "run" / "result.json").read_bytes(), "result")
    assert result.metric.name == "words changed"
    assert result.exports["onnx"].file == "onnx"
    assert result.best.divergence < 0.1
    assert all(row.generated > 4 for row in result.latency)
    assert "whole generation" in (tmp_path / "run" / "report.html").read_text()
    for name in (ENCODER, "config.json", "generation_config.json", "preprocessor_config.json"):
        assert (folder / name).is_file()
    decoder = onnx.load(folder / DECODER)
    onnx.checker.check_model(decoder)
    branches = {each.name: each.g for each in decoder.graph.node[0].attribute}
    counts = {name: Counter(n.op_type for n in each.node) for name, each in branches.items()}
    # Each of two blocks has ten layers, of which a later step skips the encoder's keys and values.
    assert counts["else_branch"]["MatMulInteger"] == 2 * 10 + 1
    assert counts["then_branch"]["MatMulInteger"] == 2 * 8 + 1
    matrices = [
        each for each in decoder.graph.initializer if each.data_type == onnx.TensorProto.INT8
    ]
    assert len(matrices) <= 2 * 10 + 2  # With the head, which is the embedding, and the positions.
    assert "soxr.resample" in result.snippets[0].code
    assert "ORTModelForSpeechSeq2Seq" in result.snippets[1].code


@pytest.mark.slow
def test_a_model_that_generates_has_the_runtimes_quantiser_as_its_baseline(tmp_path):
    clips, run = write_clips(tmp_path / "clips", range(20)), tmp_path / "run"
    automl.compress(save_whisper(tmp_path / "whisper"), clips, within=0.5, effort="quick", out=run)
    baseline = RunResult.parse((run / "result.json").read_bytes(), "result").baseline
    assert baseline.quantiser == "quantize_dynamic"
    assert baseline.bytes < baseline.original_bytes
    assert 0 < baseline.expected_loss < 0.5
    assert baseline.speedup > 0
