"""DICOM files, encoded by hand in explicit little endian, independently of the reader."""

import struct

import numpy as np

PATIENT_NAME = "Mustermann^Erika"
CT_CLASS, REPORT_CLASS = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.88.11"


def write_dicom(
    path,
    pixels,
    position=(0, 0, 0),
    orientation=(1, 0, 0, 0, 1, 0),
    spacing=(1, 1),
    *,
    series=1,
    instance=1,
    rescale=(1, 0),
    photometric="MONOCHROME2",
    storage_class=CT_CLASS,
):
    """`spacing` is between rows and then between columns, and `rescale` is slope and intercept."""
    uid = f"1.2.3.{series}.{instance}"
    meta = [(2, 2, "UI", storage_class), (2, 3, "UI", uid), (2, 0x10, "UI", "1.2.840.10008.1.2.1")]
    elements = [
        (0x08, 0x16, "UI", storage_class),
        (0x08, 0x18, "UI", uid),
        (0x10, 0x10, "PN", PATIENT_NAME),
        (0x20, 0x0E, "UI", f"1.2.3.{series}"),
        (0x20, 0x32, "DS", position),
        (0x20, 0x37, "DS", orientation),
    ]
    if pixels is not None:
        elements += [
            (0x28, 0x02, "US", 1),
            (0x28, 0x04, "CS", photometric),
            (0x28, 0x10, "US", pixels.shape[0]),
            (0x28, 0x11, "US", pixels.shape[1]),
            (0x28, 0x30, "DS", spacing),
            *((0x28, 0x100 + index, "US", value) for index, value in enumerate([16, 16, 15, 0])),
            (0x28, 0x1052, "DS", rescale[1:]),
            (0x28, 0x1053, "DS", rescale[:1]),
            (0x7FE0, 0x10, "OW", np.asarray(pixels, "<u2").tobytes()),
        ]
    header = b"".join(_encode_element(*element) for element in meta)
    header = _encode_element(2, 0, "UL", struct.pack("<I", len(header))) + header
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        bytes(128) + b"DICM" + header + b"".join(_encode_element(*x) for x in elements)
    )


def _encode_element(group, element, representation, value):
    if representation == "US":
        value = struct.pack("<H", value)
    elif representation == "DS":
        value = "\\".join(f"{number:.8g}" for number in value)
    if isinstance(value, str):
        value = (value + ("\0" if representation == "UI" else " ") * (len(value) % 2)).encode()
    length = struct.pack("<xxI" if representation == "OW" else "<H", len(value))
    return struct.pack("<HH", group, element) + representation.encode() + length + value
