"""The built-in Tetrominoes follow the public rule."""

import numpy as np
from scipy.ndimage import find_objects, label

from data.scenes.synthetic import RenderedScenes


def test_three_whole_pieces_of_19_shapes_and_six_colours_lie_on_black():
    scenes, shapes, colours, edges = (
        RenderedScenes("tetrominoes", "val", 100, (35, 35)),
        set(),
        set(),
        0,
    )
    for scene in map(scenes.scene, range(len(scenes))):
        [image], [mask] = scene.images, scene.masks
        assert np.bincount(mask.ravel()).tolist() == [35 * 35 - 300, 100, 100, 100]
        assert not image[mask == 0].any()
        edges += np.array([side.any() for side in (mask[0], mask[-1], mask[:, 0], mask[:, -1])])
        for number, box in enumerate(find_objects(mask), 1):
            assert label(mask == number)[1] == 1
            shapes.add(str((mask[box] == number)[::5, ::5]))
            [colour] = np.unique(image[mask == number], axis=0)
            assert np.array_equal(colour, 255 * scene.factors[number - 1, -3:])
            colours.add(tuple(colour))
    assert (len(shapes), len(colours), edges.all()) == (19, 6, True)


def test_another_size_shows_the_same_scene():
    small, large = (RenderedScenes("tetrominoes", "val", 2, (n, n)).scene(1) for n in (35, 70))
    np.testing.assert_array_equal(large.images, small.images.repeat(2, axis=1).repeat(2, axis=2))
