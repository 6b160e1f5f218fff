"""In a chat, an answer is the tokens that follow the prefill in ordinary text."""

import pytest
import torch

import credmech as cm
from tests import reference
from tests.model.pieces import reciting, sentencepiece
from tests.support import close, fresh, shared
from tests.tiny import templates

# Ordinary text, cut at "¦" into a prefill and an answer.
TEXTS = r"""
The answer is¦ Paris
The answer is¦ 42
The answer is¦ -5
The answer is¦ -x
The answer is¦ .5
The answer is¦ .com
The answer is¦ $5
The answer is¦ (B)
The answer is¦ "Yes"
The answer is¦ **Yes**
The answer is¦ 北京
The answer is¦:
Answer:¦ B
Answer:¦ 'Tis
Yes,¦ it
Sure!¦ Paris
(¦A
The answer is (¦A
[¦1
It is (B)¦ because
It is (B¦)
\boxed{¦42
¿¦Qué
{"answer": "¦Yes
{"answer":"¦Yes
{"answer":¦ true
{"answer": "Yes¦"
{"answer": "Yes"¦}
{'answer': '¦Yes
He said "yes"¦ and
He said "yes."¦ Then
He said 'yes'¦ and
He said 'it's fine'¦ and
He said “¦Yes
He said “yes”¦ and
He said “yes¦”
Er sagte „¦Ja
Er sagte „ja“¦ und
It's '¦Yes
It is 12"¦ long
It'¦s
It¦'s
It’¦s
C'est l'¦eau
The dogs'¦ bowl
print(f"¦Hello
It costs $¦5
It costs US$¦5
It costs £¦5
It costs 5 €¦ each
It costs 5€¦ each
From $5 to $¦10
It costs $5 or¦ $10
So $¦x
So $x$¦ is
So $x¦$
It is 5¦%
It is 5%¦ of
It is 30°¦C
It is 30¦°C
The answer is -¦5
The answer is ~¦5
The answer is +¦5
x = -¦5
x =¦ 5
x=¦5
x <¦ 5
5 -¦ 3
5-¦3
2 +¦ 2
2 *¦ 3
2*¦3
x^¦2
France ->¦ Paris
France →¦ Paris
France -¦ Paris
France —¦ Paris
France—¦Paris
| France |¦ Paris
Tom &¦ Jerry
-¦5
-¦ Paris
Cities:\n-¦ Paris
•¦ Paris
1.¦ Paris
>¦ Paris
#¦ Paris
####¦ 42
It is #¦1
C#¦ is
C++¦ is
Ask @¦alice
**¦Yes
The answer is **¦Yes
The answer is *¦Yes
The answer is _¦Yes
The answer is `¦ls
Option 1 **¦Yes
**Answer:**¦ Yes
**Answer**:¦ Yes
**Answer:** **¦Yes
*So*¦ it
Use `ls`¦ to
Use `np.¦array
It is **Yes¦**
```¦python
snake_¦case
<answer>¦Yes
<answer>Yes¦</answer>
<¦answer
well-¦known
well¦-known
and/¦or
1/¦2
1¦/2
10 /¦ 2
It is in /¦usr
https://¦example
https://example.¦com
example¦.com
Paris¦.
Paris¦, France
Paris¦?
Paris¦...
It is 3.¦14
It is 3¦.14
It is 1,¦000
In 19¦45
1 2 3¦ 4
1, 2,¦ 3
[1,2,¦3
At 12:¦30
Question 1:¦ 42
On the 4¦th
It has 4¦ legs
Answer:\n¦Paris
Answer:¦\nParis
Answer:¦\n
def f():\n   ¦ return
答案是¦北京
答案是¦A
答案：¦是
答案是“¦北京
答案是“北京”¦吧
它是GPT¦模型
Paris¦。
答えは「¦東京
コーヒー¦です
คำตอบคือ¦ใช่
정답은¦ 서울
Ответ:¦ Да
उत्तर है¦ हाँ
Rating from 1 to 10:¦ 8
Confidence 0-9:¦ 8
Population in 2020:¦ 8
Answer to 2+2:¦ 4
Answer:¦ ?
Great 👍¦ Yes
"""
CASES = [line.replace("\\n", "\n").split("¦") for line in TEXTS.strip().split("\n")]


def spelled(model, prefill, answer):
    encoded = model.prompt_encoder.encode(cm.Prompt("Well?", prefill=prefill))
    return model.tokenizer.decode(encoded.ids + model.prompt_encoder.answer(encoded, answer))


@pytest.mark.parametrize(("prefill", "rest"), CASES)
def test_prefill_and_answer_read_as_ordinary_text_however_the_answer_is_typed(prefill, rest):
    model, answer = shared("llama"), rest.lstrip(" ")
    given = prefill + " " * prefill.endswith(" ")
    for typed in (answer, " " + answer):
        assert spelled(model, given, typed).endswith(f"assistant\n{prefill}{rest}")


@pytest.mark.parametrize("prefill", ["The answer is ", "( ", "答案是 ", "* ", "It costs $ "])
def test_a_space_that_ends_the_prefill_goes_to_the_answers_first_token(prefill):
    model, plain = shared("llama"), reference.tiny("llama")
    inputs = reference.extended(plain.inputs(cm.Prompt("Well?")), plain.ids(prefill[:-1]))
    expected = plain.logits(inputs)[-1].log_softmax(-1)[plain.ids(" Yes") * 2]
    prompts = [cm.Prompt("Well?", prefill=prefill)] * 2
    close(cm.score(model, prompts, cm.LogProb(["Yes", " Yes"])), expected)


@pytest.mark.parametrize(
    ("prefill", "answer"),
    [
        ("*", "Yes"),
        ("Yes /", "No"),
        ("Run ls -", "l"),
        ("It fell -", "5"),
        ("yes", "/no"),
        ("My ans", "wer"),
        ("Score out of 10:", "10"),
        ("The year after 1999", "2000"),
    ],
)
def test_where_ordinary_text_has_both_spellings_the_user_must_say(prefill, answer):
    model = shared("llama")
    with pytest.raises(cm.CredmechError, match="whether a space comes between"):
        spelled(model, prefill, answer)
    assert spelled(model, prefill, " " + answer).endswith(f"{prefill} {answer}")
    rest, space, last = prefill.rpartition(" ")
    assert spelled(model, rest + space, last + answer).endswith(prefill + answer)


@pytest.mark.parametrize("name", ["llama", "smolvlm"])
def test_the_score_after_a_bracket_is_that_of_the_bare_letters(name):
    model, plain = shared(name), reference.tiny(name)
    start = plain.answer(cm.Prompt("Well?"), "It is (")
    logits = plain.logits(reference.extended(plain.inputs(cm.Prompt("Well?")), start))[-1]
    prompt = cm.Prompt("Well?", prefill="It is (")
    expected = logits[plain.ids("A")] - logits[plain.ids("B")]
    close(cm.score(model, prompt, cm.LogitDiff("A", "B")), expected)


@pytest.mark.parametrize(("prefill", "piece"), [("(", "A"), ("the", "▁A"), ("the ", "▁A")])
def test_sentencepiece_adds_no_space_of_its_own(prefill, piece):
    tokenizer = sentencepiece(templates.QWEN3_VL)
    hf = reciting(tokenizer, [tokenizer.convert_tokens_to_ids(piece)])
    score = cm.score(cm.wrap(hf, tokenizer), cm.Prompt("Well?", prefill=prefill), cm.LogProb("A"))
    with torch.no_grad():
        close(score[0], hf(torch.tensor([[5]])).logits[0, -1].log_softmax(-1).max())


def test_a_template_that_moves_the_system_message_still_gives_the_answer_its_space():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[INST] {{ messages[0].content + ' ' if loop.last }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}{% endif %}{% endfor %}"
    )
    model = fresh("gpt2", processor_kwargs={"chat_template": template})
    expected = reference.tiny("gpt2").margin("[INST] Be brief. Is it?[/INST]", " Yes", " No")
    prompt = cm.Prompt("Is it?", system="Be brief.")
    close(cm.score(model, prompt, cm.LogitDiff("Yes", "No"))[0], expected)


@pytest.mark.slow
def test_a_space_that_was_given_costs_a_digit_nothing_and_is_not_written_twice():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, plain = cm.load(name), reference.real(name)
    prompt = cm.Prompt("What is 1 + 1? Reply in JSON.", prefill='{"answer": ')
    inputs = reference.extended(plain.inputs(prompt), plain.ids(prompt.prefill))
    expected = plain.logits(inputs)[-1].log_softmax(-1)[plain.ids("2")]
    close(cm.score(model, prompt, cm.LogProb("2")), expected, 1e-3)
    assert not cm.generate(model, prompt, max_new_tokens=3)[0].startswith(" ")
