"""Formatting stacks of landmarks as other programs write them."""

import geomjax as gj

SKULL_IDS = [f"skull {i}" for i in range(4)]


def format_points(points, end="\n"):
    return "".join(" ".join(map(str, point)) + end for point in points)


def read_stack(path, text, **options):
    path.write_text(text)
    return gj.read_cohort(path, **options)


def format_morphologika(skull_shapes):
    header = "[Individuals]\n4\n[Landmarks]\n5\n[Dimensions]\n3\n[Names]\n" + "\n".join(SKULL_IDS)
    blocks = [f"\n'#{index}\n{format_points(shape)}" for index, shape in enumerate(skull_shapes)]
    return f"{header}\n[rawpoints]{''.join(blocks)}[wireframe]\n1 2\n"


def format_tps(skull_shapes):
    return "".join(
        f"LM3=5\n{format_points(x)}ID={SKULL_IDS[i]}\n" for i, x in enumerate(skull_shapes)
    )
