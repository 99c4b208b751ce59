"""The codes of spoken languages, from the ways in which files and people name them."""

import re

_NAMED = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, ca valencian, cs czech, cy welsh, da danish,
de german, el greek, en english, es castilian, es spanish, et estonian, eu basque, fa persian, fi finnish,
fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian,
ht haitian, ht haitian creole, hu hungarian, hy armenian, id indonesian, is icelandic, it italian,
ja japanese, jw javanese, jw jv, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb letzeburgesch, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori,
mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my burmese, my myanmar,
ne nepali, nl dutch, nl flemish, nn nynorsk, no nb, no norwegian, oc occitan, pa panjabi, pa punjabi,
pl polish, ps pashto, ps pushto, pt portuguese, ro moldavian, ro moldovan, ro romanian, ru russian,
sa sanskrit, sd sindhi, si sinhala, si sinhalese, sk slovak, sl slovenian, sn shona, so somali, sq albanian,
sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen,
tl filipino, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish,
yo yoruba, yue cantonese, yue cantonese chinese, zh chinese, zh mandarin, zh mandarin chinese
"""
CODES = {name: code for code, name in (pair.strip().split(" ", 1) for pair in _NAMED.split(","))}
"""By English name, for the languages that Whisper knows."""


def language_code(name: str) -> str:
    """Whisper's code for a code, a locale, a name or a token. Anything else comes back in lower case.

    >>> [language_code(name) for name in ("German", "zh-CN", "<|hi|>", "Klingon")]
    ['de', 'zh', 'hi', 'klingon']
    """
    plain = re.sub(r"^([a-z]{2,3})[-_].*", r"\1", name.strip().lower().removeprefix("<|").removesuffix("|>"))
    return CODES.get(plain, plain)
