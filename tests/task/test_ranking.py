"""Rerankers: their data, nDCG, and that everything goes by query."""

import json
import random

import pytest
import torch
import transformers
from sklearn.metrics import ndcg_score

import automl
from automl.api.arguments import gather_inputs
from automl.reporting.verdict import heading
from automl.runs.result import RunResult
from automl.task.ranking import Ranking
from tests.tiny_hf import WORDS, save_bert, save_tokenizer

QUERIES, PASSAGES = 30, 14


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    save_bert(folder, transformers.BertForSequenceClassification, num_labels=1)
    return str(save_tokenizer(folder))


def judged_pairs():
    draw = random.Random(0)
    queries = [" ".join(draw.sample(WORDS[2:], 4)) for _ in range(QUERIES)]
    return [
        (query, " ".join(draw.choices(WORDS[2:], k=draw.randint(7, 12))), number % 3)
        for query in queries
        for number in range(PASSAGES)
    ]


def write_table(path, labelled=True):
    rows = [("query", "passage", "relevance"), *random.Random(1).sample(judged_pairs(), 420)]
    path.write_text("".join("\t".join(map(str, r[: 2 + labelled])) + "\n" for r in rows), "utf-8")
    return str(path)


def write_beir(folder, row="{}\t{}\t{}", header="query-id\tcorpus-id\tscore\n", least=0):
    pairs = judged_pairs()
    corpus = [{"_id": f"d{n}", "title": "", "text": p} for n, (_, p, _) in enumerate(pairs)]
    queries = [{"_id": f"q{n}", "text": pairs[n * PASSAGES][0]} for n in range(QUERIES)]
    for name, rows in (("corpus", corpus), ("queries", queries)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "qrels").mkdir()
    grades = [(f"q{n // PASSAGES}", f"d{n}", g) for n, (*_, g) in enumerate(pairs) if g >= least]
    (folder / "qrels/test.tsv").write_text(header + "\n".join(row.format(*e) for e in grades))
    return str(folder)


def task_of(model, data):
    return gather_inputs(model, data, {}, ()).load()


def whole(split):
    return split.batch(range(len(split)))


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_ndcg_is_scikit_learns_also_with_ties(levels):
    torch.manual_seed(0)
    scores, gains = torch.randint(levels, (25, 1)).float(), torch.randint(3, (25,))
    metric = Ranking().new_metric()
    metric.add(scores, gains, 1)
    assert metric.result() == pytest.approx(ndcg_score(gains[None], scores.T, k=10), abs=1e-6)


@pytest.mark.parametrize("level", [-8.0, 0.0, 8.0])
def test_the_divergence_is_the_squared_change_of_scores_of_any_sign(level):
    theirs = level + torch.linspace(-2, 2, 10)[:, None]
    assert Ranking().divergence(theirs, theirs) == 0
    assert float(Ranking().divergence(theirs + 0.5, theirs)) == pytest.approx(0.25)


def test_the_expected_loss_counts_only_the_order():
    theirs = torch.linspace(-5, 5, 50)[:, None]
    noise = torch.randn(50, 1, generator=torch.Generator().manual_seed(0))
    mine = (3 * theirs + 7, theirs + 0.3 * noise, theirs + 3 * noise, -theirs)
    losses = [float(Ranking().expected_loss(each, theirs, True)) for each in mine]
    assert losses[0] == 0 < losses[1] < 0.01 < losses[2] < 0.8 < losses[3]


def test_hopeless_passages_do_not_hide_a_loss_among_the_best():
    theirs, hopeless = torch.linspace(0, 5, 40), torch.full([100], -50.0)
    mine = theirs + torch.randn(40, generator=torch.Generator().manual_seed(0))
    alone = float(Ranking().expected_loss(mine, theirs, True))
    longer = (torch.cat([each, hopeless]) for each in (mine, theirs))
    assert float(Ranking().expected_loss(*longer, True)) == pytest.approx(alone)
    assert alone > 0.02


@pytest.mark.parametrize("form", ["table", "beir", "trec"])
def test_the_score_is_the_mean_over_whole_queries(reranker, tmp_path, form):
    data = {
        "table": lambda: write_table(tmp_path / "pairs.tsv"),
        "beir": lambda: write_beir(tmp_path),
        "trec": lambda: write_beir(tmp_path, "{} 0 {} {}", ""),
    }[form]()
    task = task_of(reranker, data)
    splits = [whole(each) for each in (task.data.train, task.data.reward, task.data.test)]
    assert sum(len(each.groups.unique()) for each in splits) == QUERIES
    test = splits[2]
    scores = task.model(**test.inputs).logits.detach()[:, 0]
    rows = [test.groups == group for group in test.groups.unique()]
    wanted = [ndcg_score(test.target[each][None], scores[each][None], k=10) for each in rows]
    facts = automl.evaluate(reranker, data, samples={"test": 5, "batch_size": 5})
    assert (facts["metric"]["name"], facts["samples"]) == ("ndcg@10", PASSAGES * len(rows))
    assert facts["score"] == pytest.approx(sum(wanted) / len(wanted), abs=1e-5)


def test_queries_with_only_relevant_passages_get_others(reranker, tmp_path):
    data = task_of(reranker, write_beir(tmp_path, least=2)).data
    test = whole(data.test)
    grades = test.target[test.groups == test.groups[0]]
    assert (grades == 2).sum() == 4
    assert (grades == 0).sum() >= 46
    assert "BM25" in data.notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [("{}\t{}\thigh", "line 2 is no judgement"), ("{1}\t{0}\t{2}", "order of the columns")],
)
def test_faulty_judgements_are_refused(reranker, tmp_path, row, message):
    with pytest.raises(automl.InputError, match=message):
        task_of(reranker, write_beir(tmp_path, row))


def test_pairs_that_share_no_query_stay_a_regression(reranker, tmp_path):
    rows = "".join(f"{passage},{query},{n / 7}\n" for query, passage, n in judged_pairs())
    (path := tmp_path / "pairs.csv").write_text(f"sentence1,sentence2,score\n{rows}", "utf-8")
    assert task_of(reranker, str(path)).objective.metric.name == "mse"


@pytest.mark.slow
def test_ruined_rankings_are_judged_so_without_labels(reranker, tmp_path):
    data = write_table(tmp_path / "pairs.tsv", labelled=False)
    job = {"compress": ["sparsity"], "budget": {"nonzeros": 0.3}, "export": {"formats": []}}
    automl.apply(
        reranker, "uniform", data=data, out=tmp_path / "run", effort="quick", progress=False, **job
    )
    result = RunResult.model_validate_json((tmp_path / "run/result.json").read_text())
    assert result.metric.name == "ranking agreement"
    assert result.original.score == pytest.approx(1)
    assert result.best.expected_loss > 0.05
    assert heading(result) == "Large loss"
