import json
from fractions import Fraction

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


@pytest.mark.parametrize("name", ["gsm8k", "arithmetic", "math", "exact", "choice"])
@pytest.mark.parametrize(
    "form",
    [
        "<think>The answer is {guess}. No.</think>\n{final}",
        "\\boxed{{{guess}}} is a guess</think><answer>{final}</answer> and not {guess}",
        "<think>Answer: {guess}, or rather <answer> {final} </answer>",
    ],
)
def test_a_guess_made_while_thinking_is_never_paid(name, form):
    guess, final = ("A", "C") if name == "choice" else ("40", "41")
    reward, text = builtin.BUILT_IN[name].function, form.format(guess=guess, final=final)
    assert (reward(text, final), reward(text, guess)) == (1, 0)
    assert reward(f"<think>The answer is {final}", final) == 0


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"\boxed{12\text{ ft}^3}", "12", "3"),
        ("The answer is 50 km^2.", "50", "2"),
        (r"\boxed{2\frac{3}{4}}", "2.75", "0.75"),
        ("It takes 2 3/4 hours.", "2.75", "0.75"),
        ("That is 1½ cups", "1.5", "1"),
        ("温度是-8", "-8", "8"),
        (r"\boxed{-\dfrac14}", "-0.25", "14"),
        (r"\boxed{2.5\times10^{3}}", "2,500", "3"),
        ("Answer: 4e-2", "0.04", "2"),
        (r"\boxed{90^\circ}", "90 degrees", "0"),
        ("The answer is 7 (3 + 4)", "$7.00", "4"),
        (r"\boxed{2\sqrt{7}}", None, "7"),
        (r"\boxed{\frac{\pi}{6}}", None, "6"),
        (r"\boxed{6\pi}", None, "6"),
        (r"\boxed{2^5}", None, "5"),
        ("Answer: 3 + 9", None, "9"),
        ("We meet at 4:30", None, "30"),
        (r"Half of 10 is 5, so \boxed{n}", None, "5"),
    ],
)
def test_gsm8k_pays_a_whole_number_and_no_piece_of_one(text, right, wrong):
    assert builtin.gsm8k(text, wrong) == 0
    assert right is None or builtin.gsm8k(text, right) == 1


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("2e-03", "0.002"),
        ("3.5E+4", "35000"),
        ("\N{EN DASH}9", "-9"),
        (r"\frac{-3}{4}", "-0.75"),
        (r"\$1,\!250", "1250"),
        ("14 (apples)", "14"),
        ("25%", "25"),
        ("x = 6", "6"),
        (r"So the answer is $\boxed{8}$.", "8"),
        *[(answer, None) for answer in (r"3\sqrt{2}", r"\frac{\pi}{4}", "[1, 2]", "9:15", "2x")],
        *[(answer, None) for answer in ("5 678", "(3)", "#N/A", "2 million", "1 or 2", "7-9")],
        ("She has 3 + 4 = 7 apples.", None),
        (r"\boxed{2+3i}", None),
    ],
)
def test_a_numeric_answer_is_read_whole_or_not_at_all(answer, value):
    assert builtin.BUILT_IN["gsm8k"].read_truth(answer) == (value and Fraction(value))


@pytest.mark.parametrize(
    ("text", "answer", "wanted"),
    [
        (r"\boxed{3.25}", r"\$3.25", 1),
        (r"\boxed{1200}", r"\$1,\!200", 1),
        (r"\boxed{4.5\times10^{33}}", "4.5e33", 1),
        (r"\boxed{2e-2}", "0.02", 1),
        (r"\boxed{\frac12}", '["$0.25$", "$0.5$"]', 1),
        (r"\boxed{[1, 2]}", "[1, 2]", 1),
        (r"\boxed{2}", "[1, 2]", 0),
        (r"\boxed{9}", "9 (books)", 1),
        ("Answer: 9 books", "9", 1),
        ("The answer is about 9, I think", "9", 1),
        (r"\boxed{0.0000003}", "0.0000002", 0),
        (r"\boxed{0.0000003}", "0", 0),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"So we get" "\n" r"Answer: 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"<answer>(1, \pi)</answer>", r"(1,\pi)", 1),
        (r"Answer: $\frac{3}{4}$", "3/4", 1),
        ("Answer: 1 1/2", "1.5", 1),
        (r"\boxed{1} and \boxed{2}", "$2$ and $1$", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
    ],
)
def test_math_reads_answers_as_data_sets_and_models_spell_them(text, answer, wanted):
    assert builtin.math(text, answer) == wanted


def test_math_takes_no_number_out_of_prose_for_the_answer():
    assert builtin.BUILT_IN["math"].read_truth("We have $x=3$, and there are then $4$ ways") is None


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("Answer: I think it must be B", "B"),
        ("Answer: I don't know", None),
        ("Answer: I", "I"),
        ("answer: (d)", "D"),
        ("The answer is a fraction, so C", "C"),
        ("The answer is A because B floats.", "A"),
        ("The best choice is A. Choice C has the wrong sign.", "A"),
        (r"$\boxed{\text{(E) } 12}$, as B is odd", "E"),
        ("C) Vitamin D", "C"),
        ("Answer: **C. Vitamin D**", "C"),
        ("Answer: B or C", None),
        ("因此答案是C。", "C"),
        ("<answer>b</answer>", "B"),
    ],
)
def test_choice_reads_the_letter_that_was_chosen(text, letter):
    assert [one for one in "ABCDEFGHIJ" if builtin.choice(text, one)] == [letter] * bool(letter)


@pytest.mark.parametrize(
    ("answer", "letter"),
    [("C. Vitamin D", "C"), ("(A) a cube", "A"), ("b", "B"), ("It sinks.\n#### D", "D")]
    + [
        (answer, None) for answer in ("A C", "(A) (C)", "A, C", "AC", "1", "Vitamin D", "#### A, C")
    ],
)
def test_a_choices_answer_is_one_letter_or_refused(answer, letter):
    assert builtin.BUILT_IN["choice"].read_truth(answer) == letter
