"""Labels and a writer for tables of landmarks."""

NAMES = ("nasion", "bregma", "apex", "zygion L", "zygion R", "inion")
IDS = [f"s{i}" for i in range(5)]


def write_rows(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), "utf-8")
    return path
