import json

import pytest

from grpojax.rewards import builtin


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("text", "answer", "wanted"),
    [
        ("So 3 + 4 = 7.\n#### 7\nTo check, take 4 from it to get 3.", "7", 1),
        ("The answer is 18 dollars. That is 2 each for 9 eggs.", "18", 1),
        ("The answer is 18 because 9 * 2 gives it", "18", 1),
        ("**Answer:** $70,000", "70000", 1),
        (r"Thus \boxed{\text{\$1{,}200}}, over 12 months", "1200", 1),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("It comes to 29.00", "Work: 1 + 28\n#### 29", 1),
        ("#### Step 1\nWe get 5", "5", 1),
        ("He owes -5", "-5", 1),
        ("He owes -5", "5", 0),
        ("10-5", "-5", 0),
        ("1, 2, 3, 4", "3", 0),
        ("The answer is 1, 2, 3 or 4", "1", 0),
        ("#### 1 2 3 4", "4", 1),
        ("#### 1\n#### 2", "1", 0),
        (r"\boxed{1} or the answer is 2", "1", 0),
        ("no idea", "0", 0),
        ("9" * 9999, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k_finds_the_final_answer(text, answer, wanted):
    assert builtin.gsm8k(text, answer) == wanted


def test_gsm8k_agrees_with_the_labels_of_its_authors(data_folder):
    problems = read(data_folder / "gsm8k/model_solutions_200.jsonl")
    pairs = [
        (p["ground_truth"], given)
        for p in problems
        for given in p.values()
        if isinstance(given, dict)
    ]
    assert len(pairs) == 800
    assert [
        given
        for truth, given in pairs
        if builtin.gsm8k(given["solution"], truth) != given["is_correct"]
    ] == []


def test_gsm8k_passes_every_reference_solution(data_folder):
    solutions = [
        row["answer"]
        for name in ("train", "test")
        for row in read(data_folder / f"gsm8k/{name}.jsonl")
    ]
    assert (
        sum(builtin.gsm8k(text, text.rpartition("#### ")[2].replace(",", "")) for text in solutions)
        == 8792
    )


@pytest.mark.parametrize(
    ("name", "arguments", "wanted"),
    [
        ("arithmetic", ("32 + 43 = 75.", "75"), 1),
        ("arithmetic", ("75, or 76", "75"), 0),
        ("exact", (" Paris\n", "Paris"), 1),
        ("exact", ("paris", "Paris"), 0),
        ("exact", ("paris", "Paris", True), 1),
        ("regex", ("<t>a\nb</t>", "<t>.*</t>"), 1),
        ("regex", ("<a>1</a><a>2</a>", "<a>(?P<answer>.*?)</a>", "1"), 0),
        ("choice", ("A cat purrs, so the answer is (C). B is wrong.", "c"), 1),
        ("choice", ("B, I think", "B"), 1),
        ("choice", ("A or B", "A"), 0),
        ("length", (30, 50, 10), -2),
        ("math", (r"so \boxed{\frac{2}{4}}", "0.5"), 1),
        ("math", (r"\boxed{x^2 - 1}", "(x-1)(x+1)"), 1),
        ("math", (r"\boxed{3}", "1 + 3 = 4\n#### 4"), 0),
    ],
)
def test_the_others(name, arguments, wanted):
    assert builtin.BUILT_IN[name].function(*arguments) == wanted
