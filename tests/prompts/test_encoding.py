import pytest

SENTENCES = [
    ("cp1252", "It\u2019s “fine” \u2013 25°C, €5…"),
    ("cp1252", "¿Cuál es el año más frío?"),
    ("cp1252", "Perché è così difficile trovare una città più bella? Può dirmi qual è?"),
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
def test_code_pages_are_guessed_and_reported(files, caplog, encoding, sentence, copies):
    content = ("id;prompt\r\n" + f"1;{sentence}\r\n" * copies).encode(encoding)
    assert files.texts("a.csv", content) == [[sentence]] * copies
    assert "--encoding" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp1251", "Привет"), ("cp1252", "Translate naïve into German"), ("cp1252", "Perché è così?")],
)
def test_a_few_words_bring_a_warning_and_the_flag_settles_them(files, caplog, encoding, words):
    files.read("a.txt", words.encode(encoding))
    assert "--encoding" in caplog.text
    assert files.texts("a.txt", words.encode(encoding), encoding=encoding) == [[words]]


def test_an_unknown_encoding_is_refused(files):
    assert "The encoding 'russian' is unknown" in files.refusal("a.txt", "Hello", encoding="russian")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("copies", [1, 3001])
def test_a_byte_order_mark_outranks_the_flag(files, encoding, copies):
    assert files.texts("a.txt", ("Café 😀?\n" * copies).encode(encoding), encoding="cp1252") == [["Café 😀?"]] * copies


@pytest.mark.parametrize("prompt", ['Is <meta charset="iso-8859-1"> right for café?', "+/v8-", "~{<:Ky2;S{#,NpJ)l~}"])
def test_text_that_looks_like_another_encoding_stays_utf8(files, prompt):
    assert files.texts("a.txt", prompt) == [[prompt]]


def test_the_first_accent_may_come_late(files):
    assert files.texts("a.txt", ("plain " * 50_000 + "\ncafé").encode("cp1252"))[1] == ["café"]


@pytest.mark.parametrize(("copies", "options"), [(1, {"encoding": "utf-8"}), (2000, {})])
@pytest.mark.parametrize("damaged", [b"caf\xc3 noir", "crème brûlée".encode("cp1252")])
def test_one_damaged_row_leaves_the_rest_utf8(files, copies, options, damaged):
    content = "café\nnaïve\n".encode() * copies + damaged
    message = files.refusal("a.txt", content, **options)
    assert message.startswith(f"a.txt:{2 * copies + 1}: A character is broken") and "--encoding" in message
    assert files.texts("a.txt", content, skip_bad_rows=True, **options) == [["café"], ["naïve"]] * copies
