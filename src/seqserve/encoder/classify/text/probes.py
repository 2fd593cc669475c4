"""Made-up texts of many kinds and lengths, for checking a model that comes with no data."""

PROBES = (
    "A charming film, with a cast that clearly enjoyed making it.",
    "Dull.",
    "",
    "My card was charged twice on 14 March. How do I get the second $38.20 back?",
    "The parcel arrived late, the box was crushed, and nobody answered the phone.",
    "not bad at all, though the last half hour drags",
    "Shares rose 3% after the central bank left interest rates unchanged on Thursday.",
    "WHY does the app log me out EVERY time I update it?!",
    "Works as described. Would buy again :)",
    "The committee will publish its findings once both laboratories have repeated the test; "
    "until then, the older guidance stays in force, and clinics should keep their records.",
    "Das Essen war kalt, aber der Kellner war freundlich.",
    "送餐很快，味道也不错。",  # noqa: RUF001
    {"text": "Where can I change my address?", "pair": "Open Settings, then choose Profile."},
    "They trailed by two goals at half time and still won, which says more about the visitors' "
    "defence than about any plan. I wanted to love it. I left tired, cold and a little bored, "
    "and yet on the train home I kept thinking about that one perfect pass.",
)
