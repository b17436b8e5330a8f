"""Groups of object names."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.replace("_", " ") for name in text.split())


PEOPLE = _names(
    "person man woman boy girl child kid lady guy baby toddler player skier surfer skateboarder snowboarder "
    "skater rider batter catcher pitcher umpire chef"
)
CATEGORIES = {
    "animal": _names("bird cat dog horse sheep cow elephant bear zebra giraffe goat duck puppy kitten"),
    "vehicle": _names("bicycle bike car motorcycle scooter airplane plane jet bus train truck van boat"),
    "furniture": _names("chair couch sofa bed table desk shelf cabinet bookcase dresser"),
    "device": _names("television monitor screen laptop computer keyboard phone cell_phone remote_control controller"),
    "appliance": _names("microwave oven stove toaster refrigerator fridge dishwasher"),
    "fruit": _names("banana apple orange strawberry lemon"),
    "vegetable": _names("broccoli carrot tomato lettuce onion"),
    "food": _names("sandwich hot_dog pizza donut cake bread burger"),
    "clothing": _names("shirt t-shirt jacket coat pants jeans shorts dress skirt sweater hat cap"),
}
CATEGORY_OF = {name: category for category, names in CATEGORIES.items() for name in names}
# What people call COCO's classes.
SYNONYMS = {
    "person": PEOPLE,
    "airplane": _names("plane jet"),
    "baseball bat": ("bat",),
    "baseball glove": _names("glove mitt"),
    "bicycle": ("bike",),
    "cat": ("kitten",),
    "cell phone": _names("phone cellphone smartphone"),
    "couch": ("sofa",),
    "cup": _names("mug glass"),
    "dining table": ("table",),
    "dog": ("puppy",),
    "donut": ("doughnut",),
    "fire hydrant": ("hydrant",),
    "handbag": _names("purse bag"),
    "laptop": ("computer",),
    "motorcycle": _names("motorbike scooter"),
    "oven": ("stove",),
    "potted plant": ("plant",),
    "refrigerator": ("fridge",),
    "remote": _names("remote_control controller"),
    "sports ball": ("ball",),
    "stop sign": ("sign",),
    "suitcase": ("luggage",),
    "surfboard": ("board",),
    "tennis racket": _names("racket racquet"),
    "tv": _names("television monitor screen"),
    "wine glass": ("glass",),
}
# Words that can follow a noun without making it a modifier, as "box" does in "pizza box".
AFTER_NOUN = _names(
    "a an the and or but is are was has have that which who while as on in at of to by for from with near next "
    "behind under over above below beside into onto through down up across along around outside inside"
)
COLORS = _names("black blue brown gray green orange pink purple red white yellow")
# Of each group, an object has one.
QUALITIES = {
    "color": (*COLORS, *_names("gold silver tan blond beige")),
    "material": _names("brick concrete glass leather metal plastic stone wood"),
    "size": _names("large small"),
    "length": _names("long short"),
    "height": _names("tall short"),
    "shape": _names("round square rectangular"),
    "state": _names("open closed"),
    "pose": _names("standing sitting walking running lying jumping"),
}
