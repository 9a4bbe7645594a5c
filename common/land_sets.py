"""The classes and scalings that the paper uses for its two data sets."""

from common.land import UNLABELLED, Encoding, LandClass, Scaling


def numbered_classes(colours: dict[str, str]) -> tuple[LandClass, ...]:
    """From names and colours, for files that count the classes from 0."""
    return tuple(LandClass(name, (str(i),), c) for i, (name, c) in enumerate(colours.items()))


GEONRW = Encoding(
    numbered_classes(
        {
            UNLABELLED: "#000000",
            "forest": "#2CA02C",
            "water": "#1F77B4",
            "agricultural": "#8C564B",
            "urban": "#7F7F7F",
            "grassland": "#BCBD22",
            "railway": "#FF7F0E",
            "highway": "#9467BD",
            "airport_shipyard": "#17BECF",
            "roads": "#D62728",
            "buildings": "#E377C2",
        }
    ),
    (
        Scaling("image", (0,) * 3, (255,) * 3, bands=(1, 2, 3)),
        Scaling("sar", (0,), (100,), "float32", "amplitude"),
    ),
)
DFC2020 = Encoding(
    numbered_classes(
        {
            UNLABELLED: "#000000",
            "forest": "#009900",
            "shrubland": "#C6B044",
            "savanna": "#FBFF13",
            "grassland": "#B6FF05",
            "wetlands": "#27FF87",
            "croplands": "#C24F44",
            "urban": "#A5A5A5",
            "snow_ice": "#69FFF8",
            "barren": "#F9FFA4",
            "water": "#1C0DFF",
        }
    ),
    (
        Scaling("image", (0,) * 3, (3500,) * 3, "uint16", bands=(4, 3, 2)),
        Scaling("sar", (-20,) * 2, (5,) * 2, "float32"),
    ),
)
METRES = Scaling("dem", (0,), (1,), "float32", "unclipped")
"""Heights as the original feeds them: unchanged."""
