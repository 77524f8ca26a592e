"""Small PDFs, in base64."""

import base64
import io

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def _dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf(*pages, password=None, cipher="RC4-128"):
    """An empty page stands for a scanned one."""
    font = _dictionary(
        Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica")
    )
    writer = PdfWriter()
    for text in pages:
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        content = StreamObject()
        content.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm=cipher)
    writer.write(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def packed_pdf(content):
    """One page that is drawn by `content`, compressed."""
    writer = PdfWriter(clone_from=io.BytesIO(base64.b64decode(pdf(""))))
    stream = StreamObject()
    stream.set_data(content)
    writer.pages[0].replace_contents(stream.flate_encode())
    writer.write(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()
