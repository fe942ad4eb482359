from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.rewards import math_answer

WORKING = "She has 16 - 3 - 4 = <<16-3-4=9>>9 eggs, at $2 each and $3 a box.\n"


def score(reply, answer):
    return math_answer(completions=[reply], answer=[answer])[0]


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        ("#### 18", "18"),
        ("#### 18", "9 * 2 = 18, in 1 day\n#### 18"),
        ("#### 1,200", 1200),
        ("#### -3", -3),
        ("#### 18\nI hope that helps with question 4!", "18"),
        (r"\boxed{18}", "18"),
        (r"So $\boxed{\$1{,}200}$ after 3 days.", "1,200"),
        (r"\[ \boxed{18 \text{ dollars}} \]", "18"),
        (r"\boxed{\text{18}}", "18"),
        ("\\boxed{17} That is wrong. Let me redo it:\n\\boxed{18}", "18"),
        (r"So \boxed{18}. (A common wrong answer is 9.)", "18"),
        (r"\boxed{5} \quad \text{and} \quad \boxed{-1}", "-1, 5"),
        ("#### 18 dollars\nThat took 3 steps.", "18"),
        ("#### 2. Add them\nShe makes 18 dollars.", "18"),
        ("To answer this, take 9 eggs. She makes 18 dollars.", "18"),
        ("<answer>The total is 18</answer> after 3 days", "18"),
        ("3 + 6\n18", "18"),
        ("She has about ~18 eggs", "18"),
        ("答案是18。", "18"),
        ("They meet at 2:15 today.", "2:15"),
        (r"It is 2\sqrt{2} long.", r"\sqrt{8}"),
        (r"\boxed{18}. The answer is correct for all 3 cases.", "18"),
        (r"The final answer is $\boxed{18}$. I hope it is correct.", "18"),
        ("The answer is 18.", "18"),
        ("The answer is 18. That took 2 steps.", "18"),
        ("The answer is: 18 dollars for 9 eggs", "18"),
        ("The answer is 9 * 2 = 18 dollars.", "18"),
        ("The answer is 18 (9 * 2).", "18"),
        ("The answer is that she makes $18.", "18"),
        ("**Answer:** 18", "18"),
        ("**Final Answer**: **18**", "18"),
        ("Final answer:\n\n$$\n18\n$$", "18"),
        ("### Answer\n18", "18"),
        ("A: 18", "18"),
        ("<answer>\n18\n</answer> in 2 steps", "18"),
        ("#### Step 2\nShe makes 18 dollars.", "18"),
        ("The result is 9. Twice that makes 18.", "18"),
        ("The answer is 9 eggs so far.\nFinal answer: 18", "18"),
        ("She makes 9 x 2 = $18 every day.", "18"),
        ("She makes **$18** in 1 day.", "18"),
        ("She pays $5 and keeps $18.00.", "18"),
        ("It costs €1,234,567.50", "1234567.5"),
        ("It is 70 000 metres.", "70000"),
        (r"The answer is \$70,000.", "70000"),
        ("She is at -$5 now.", "-5"),
        ("It is \u22125 degrees.", "-5"),
        ("It is 18km", "18"),
        ("The area is 18 m^2.", "18"),
        ("The area is 18 cm².", "18"),
        ("That is 25%.", "25"),
        ("That is 25%.", "0.25"),
        ("She eats 3/4 of it.", "0.75"),
        ("She eats 1 1/2 pies.", "1.5"),
        ("She eats 1½ pies.", "3/2"),
        ("The answer is .5", "1/2"),
        ("The answer is 0.00001", 1e-5),
        (r"It is \frac{3}{4} of the pie.", "3/4"),
        (r"It is \(\dfrac{6}{8}\).", r"\frac{3}{4}"),
        (r"So $x = 18$.", "18"),
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}"),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1"),
        (r"\boxed{(1,200)}", "(1, 200)"),
        (r"\boxed{\left[0, \frac{1}{2}\right)}", "$[0, 0.5)$"),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{5!}", "120"),
        (r"\boxed{\begin{pmatrix}0.5\\2\end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        (r"\boxed{\text{Monday}}", "Monday"),
        ("The answer is monday.", "Monday"),
        ("The answer is 18!", "18 km"),
        ("She has 18 left. The answer is correct.", "18 eggs"),
        ("It costs $1.5 million.", "1,500,000"),
        (r"$\boxed{5}$ and $\boxed{-1}$", "-1, 5"),
        ("The answer is 18.", ["17", "18"]),
    ],
)
def test_ordinary_endings_are_taken_and_only_for_their_own_value(ending, answer):
    assert score(WORKING + ending, answer) == 1
    assert [score(WORKING + ending, other) for other in ("9", "2", "3")] == [0, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "9 * 2 = 18\n#### 19",
        "#### 180",
        "#### -18",
        "#### 18.5",
        "#### 1,018",
        "The answer is 17 or 18.",
        "The answer is 18 or 17.",
        "The answer is 18, 19, 20.",
        "The answer is 18 million.",
        "It is 17 or 18 dollars.",
        r"\boxed{18} or \boxed{19}",
        r"\boxed{19} or \boxed{18}",
        r"\boxed{17, 18}",
        r"\boxed{17} \text{ or } \boxed{18}",
        r"$\boxed{17}$, or maybe $\boxed{18}$",
        "It is $17 or $18.",
        "It is 17, or perhaps 18.",
        r"It is 18, so \boxed{?!}",
        r"It is 18, so \boxed{}",
        r"\boxed{18",
        "<think>The answer is 18.",
        "The answer is 18.</think>I do not know.",
    ],
)
def test_wrong_hedged_and_unfinished_answers_are_refused(reply):
    assert score(reply, "18") == 0


@pytest.mark.parametrize(
    ("reply", "answer"), [("2x + 1", "3x + 1"), ("ab + 1", "cd + 1"), ("dog", "god")]
)
def test_a_symbolic_answer_is_compared_as_a_whole(reply, answer):
    assert score(rf"\boxed{{{reply}}}", answer) == 0
    assert score(r"\boxed{1}", answer) == 0


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [
        ("52_8", "52_{8}", "52_9"),
        ("x = 101_{2}", "101", "101_3"),
        ("4:30", "04:30", "2:15"),
        (r"\text{4:30 p.m.}", "4:30 pm", "4:30 am"),
        ("3:16", r"\frac{3}{16}", "6:32"),
        ("2020-01-02", "2020-1-2", "2021-02-02"),
        ("0.0000001", "1e-7", "0.0000002"),
        ("It takes 1e-7 in all.", "1e-7", "2e-7"),
        ("0.0000001", r"10^{-7}", "0"),
        ("(1, 0.0000001)", "(1, 10^{-7})", "(1, 0.0000002)"),
        ("1.0000001", "1.00000010", "1.0000002"),
        (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{98}}"),
        ("1/12", "0.083333", "0.083"),
        ("no", r"\text{No}", "on"),
        (r"\text{north east}", "North East", "north west"),
        ("no, yes", "yes, no", "yes, on"),
        ("xy", "yx", "xz"),
        ("70 000", "70000", "80 000"),
        ("3,5", "3.5", "35"),
        (r"2 \text{ and } 3", "3, 2", "3"),
        (r"36 \mbox{ inches}^2", "36", "2"),
        ("abc + 1", "1 + abc", "1"),
        ("x + 1", "1 + x", "x - 1"),
        (r"1 - \frac{1}{\mathrm{e}}", "1 - e^{-1}", r"1 + \frac{1}{\mathrm{e}}"),
    ],
)
@pytest.mark.parametrize("form", [r"So $\boxed{{{}}}$.", "The answer is {}."])
def test_a_lookalike_is_refused(answer, same, other, form):
    assert [score(form.format(said), answer) for said in (same, other)] == [1, 0]


@pytest.mark.parametrize("padding", [0, 10, 20, 30])
def test_a_long_reply_is_read_wherever_its_ending_begins(padding):
    working = "We have\n$$\nx + 3 = y + 44\n$$\nand more.\n" * 60
    assert score(f"{working}{'a' * padding} So\n$$18$$", 18) == 1


@pytest.mark.parametrize(
    "number", ["2.5e3", "2.5E+03", r"2.5 \times 10^3", "2.5 \xd7 10^{3}", "50^{2}"]
)
def test_a_power_in_prose_keeps_its_exponent(number):
    scores = [score(f"It takes {number} joules in all.", answer) for answer in (2500, 25, 50, 3)]
    assert scores == [1, 0, 0, 0]


def test_e_before_a_sign_may_be_eulers_number():
    for answer, reply in [("2e-2", "2(e - 1)"), (r"\frac{3e + 1}{2}", r"\frac{3e+1}{2}")]:
        assert score(rf"\boxed{{{reply}}}", answer) == score(rf"So ${answer}$.", reply) == 1
    assert score(r"\boxed{0.02}", "2e-2") == 1
    assert score(r"\boxed{3e-2}", "2e-2") == 0


@pytest.mark.parametrize(
    ("question", "answer", "unfinished", "finished"),
    [
        ("What is 12 times 34?", 408, "That is 12 * 34.", "12 * 34 = 408"),
        ("What is 12 times 34?", 408, r"\boxed{34 \times 12}", r"\boxed{12 \times 34 = 408}"),
        ("What is 1,200 times 34?", 40800, r"$1200 \cdot 34$", "So 40,800."),
        ("What is 3 - 8?", -5, "The answer is 3 - 8.", "The answer is -5."),
        ("What is 1.5 + 2.25?", 3.75, "#### 1.5 + 2.25", r"\boxed{\frac{15}{4}}"),
        ("Divide 84 by 2.", 42, r"\boxed{\frac{84}{2}}", r"\boxed{42}"),
        ("Share 1 cake among 2, or 1 - 0.5.", 0.5, "1 - 0.5", "1/2"),
        ("Add 1/2 and 1/4.", "3/4", r"\boxed{\frac{1}{2} + \frac{1}{4}}", r"\boxed{\frac34}"),
        ("Which is more, 2 * 10^3 or 3 * 10?", 2000, "2 * 10 * 10 * 10", r"$2 \times 10^3$"),
    ],
)
def test_repeating_the_questions_sum_is_no_answer(question, answer, unfinished, finished):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for prompt in (question, chat):
        assert math_answer([unfinished, finished], answer, prompts=[prompt] * 2) == [0, 1]
    assert score(unfinished, answer) == 1  # Its value is right, so only the question tells.


def test_an_answer_that_is_a_sum_may_use_the_questions_numbers():
    reply, question = r"\boxed{\sqrt{3} + 2}", "Solve (x - 2)^2 = 3 for x > 2."
    assert math_answer([reply], r"2 + \sqrt{3}", prompts=[question]) == [1]


def test_only_the_last_reply_of_a_conversation_counts():
    conversation = [
        {"role": "assistant", "content": "#### 17"},
        {"role": "assistant", "content": "#### 18"},
        {"role": "tool", "content": "#### 19"},
    ]
    assert [score(conversation, n) for n in (17, 18, 19)] == [0, 1, 0]


def test_a_row_without_an_answer_is_not_scored():
    assert [score("0", blank) for blank in (None, "", float("nan"), 0)] == [None, None, None, 1]


def test_it_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(score, "1/2", "0.5").result() == 1


@given(st.integers(-(10**12), 10**12), st.sampled_from(["#### {}", "Answer: {:,}", "So ${:,}."]))
def test_a_whole_number_equals_only_itself(number, form):
    reply = WORKING + form.format(number)
    assert (score(reply, number), score(reply, number + 1)) == (1, 0)


@given(st.lists(st.sampled_from([*"$\\{}()1,. \n-*", "####", r"\boxed{", "answer:", "word"])))
def test_a_jumble_of_marks_without_the_answer_scores_0(pieces):
    assert score("".join(pieces), "7") == 0
