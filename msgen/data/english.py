"""Just enough English to put class names into questions."""

_PLURALS = {
    "child": "children",
    "deer": "deer",
    "fish": "fish",
    "foot": "feet",
    "goose": "geese",
    "knife": "knives",
    "leaf": "leaves",
    "man": "men",
    "mango": "mangoes",
    "mouse": "mice",
    "person": "people",
    "potato": "potatoes",
    "sheep": "sheep",
    "shelf": "shelves",
    "tomato": "tomatoes",
    "tooth": "teeth",
    "woman": "women",
}


def is_plural(name: str) -> bool:
    word = name.split()[-1].lower()
    if word in _PLURALS.values():
        return word not in _PLURALS
    return word.endswith("s") and not word.endswith(("ss", "us", "nis"))


def plural(name: str) -> str:
    if is_plural(name):
        return name
    *rest, word = name.split()
    if word.lower() in _PLURALS:
        word = _PLURALS[word.lower()]
    elif word.endswith(("s", "x", "ch", "sh")):
        word += "es"
    elif word.endswith("y") and word[-2:-1] not in "aeiou":
        word = word[:-1] + "ies"
    else:
        word += "s"
    return " ".join([*rest, word])


def be(name: str) -> str:
    return "are" if is_plural(name) else "is"


def article(name: str) -> str:
    """The indefinite article with its trailing space; none for a plural."""
    return "" if is_plural(name) else "an " if name[0].lower() in "aeiou" else "a "
