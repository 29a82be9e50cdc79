import pytest

SENTENCES = [
    ("cp1252", "Translate naïve into German"),
    ("cp1252", "It\u2019s “fine” \u2013 25°C, €5…"),
    ("cp1252", "¿Cuál es el año más frío?"),
    ("cp1252", "Perché è così?"),
    ("cp1252", "Não sei a informação, você pode?"),
    ("cp1252", "Wie groß ist die Fläche Österreichs?"),
    ("cp1252", "Crème brûlée with a señor in Tromsø"),
    ("cp1252", "Did Ørsted know Ampère, or Pérez from Bogotá? " + "Answer in plain English. " * 9),
    ("cp1250", "Jaka jest największa rzeka? Proszę o krótką odpowiedź."),
    ("cp1250", "Napiš báseň o řece a přírodě."),
    ("cp1250", "Írj egy verset a gyönyörű őszről."),
    ("cp1251", "Напиши стихотворение про зиму."),
    ("cp1253", "Γράψε ένα ποίημα με θέμα τη θάλασσα."),
    ("cp1254", "İzmir'in en güzel yeri neresi? Teşekkürler, sağ ol."),
    ("cp1255", "כתוב שיר על הים בבקשה"),
    ("cp1256", "اكتب قصيدة عن البحر"),
    ("cp1257", "Parašyk eilėraštį apie jūrą."),
    ("cp874", "เขียนบทกวีเกี่ยวกับทะเล"),
    ("cp932", "海についての詩を書いてください。"),
    ("cp932", "フランスの首都はどこですか。エンジンの仕組みを説明して"),
    ("gbk", "请写一首关于大海的诗。"),
    ("cp949", "바다에 관한 시를 써 주세요."),
    ("cp950", "請寫一首關於大海的詩。"),
    ("mac_roman", "Wie groß ist die Fläche Österreichs?"),
]


@pytest.mark.parametrize(("encoding", "sentence"), SENTENCES)
@pytest.mark.parametrize("copies", [1, 3000])
def test_code_pages_are_told_and_reported(files, caplog, encoding, sentence, copies):
    content = ("id;prompt\r\n" + f"1;{sentence}\r\n" * copies).encode(encoding)
    assert files.texts("a.csv", content) == [[sentence]] * copies
    assert "--encoding" in caplog.text


def test_an_unclear_code_page_is_refused_and_the_flag_settles_it(files):
    content = "Привет".encode("cp1251")
    assert "--encoding" in files.refusal("a.txt", content)
    assert files.texts("a.txt", content, encoding="cp1251") == [["Привет"]]
    assert "unknown encoding 'russian'" in files.refusal("a.txt", content, encoding="russian")


def test_the_first_accent_may_come_late(files):
    assert files.texts("a.txt", ("plain " * 50_000 + "\ncafé").encode("cp1252"))[1] == ["café"]


def test_one_damaged_row_leaves_the_rest_utf8(files):
    content = "café\nnaïve\n".encode() + b"caf\xe9 noir\n"
    assert files.refusal("a.txt", content).startswith("a.txt:3: broken character")
    assert files.texts("a.txt", content, skip_bad_rows=True) == [["café"], ["naïve"]]


def test_files_of_two_encodings_joined_are_not_guessed_at(files):
    assert "--encoding" in files.refusal("a.txt", "café\n".encode() + "crème brûlée\n".encode("cp1252"))
