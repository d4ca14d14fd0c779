"""Chinese-English pairs generated from a small, model-written grammar. They show that a run learns, and no more."""

from itertools import product

PEOPLE = [
    ("我", "I"),
    ("你", "you"),
    ("我们", "we"),
    ("他们", "they"),
    ("他", "he"),
    ("她", "she"),
    ("老师", "the teacher"),
    ("医生", "the doctor"),
    ("我的朋友", "my friend"),
]
ACTIONS = [
    ("喝茶", "drink tea"),
    ("喝咖啡", "drink coffee"),
    ("吃米饭", "eat rice"),
    ("吃面包", "eat bread"),
    ("看书", "read books"),
    ("写信", "write letters"),
    ("学中文", "learn Chinese"),
    ("学英语", "learn English"),
    ("买水果", "buy fruit"),
    ("听音乐", "listen to music"),
]
PLACES = [
    ("", ""),
    ("在家", " at home"),
    ("在学校", " at school"),
    ("在公园", " in the park"),
    ("在北京", " in Beijing"),
]


def pairs() -> list[list[str]]:
    """Return 2,250 distinct pairs. Word order differs between the two sides, and English verbs must agree."""
    result = []
    for (who, subject), (does, verb), (where, place) in product(PEOPLE, ACTIONS, PLACES):
        third_person = subject not in ("I", "you", "we", "they")
        s, do = ("s", "does") if third_person else ("", "do")
        head, rest = verb.split(" ", 1)
        sentences = [
            (f"{who}每天{where}{does}。", f"{subject} {head}{s} {rest}{place} every day."),
            (f"{who}明天会{where}{does}。", f"{subject} will {verb}{place} tomorrow."),
            (f"{who}喜欢{where}{does}。", f"{subject} like{s} to {verb}{place}."),
            (f"{who}不想{where}{does}。", f"{subject} {do} not want to {verb}{place}."),
            (f"{who}经常{where}{does}吗？", f"{do} {subject} often {verb}{place}?"),
        ]
        result += [[chinese, english[0].upper() + english[1:]] for chinese, english in sentences]
    return result
