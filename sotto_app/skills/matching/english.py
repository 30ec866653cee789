"""What word matching knows of English: which words say little, and which share a stem."""

import re
from functools import lru_cache

_FILLER = """
a about above after again against all almost already also always am an and another any anyone
anything are aren around as ask asked asking asks at be because been before being below between
both but by can cannot could couldn did didn do does doesn doing don done down during each eg
either else etc even ever every for from further get gets getting give go going got had has have
having he hello help helps her here hers hey hi him his how however i ie if in include includes
including instead into is isn it its itself just kindly let like ll look looking make makes many
may maybe me might more most much must my myself need needs no nor not now of off ok okay on once
one only onto or other our ours out over own per please possible provide provides quite rather re
really same says shall she should skill skills so some someone something such sure tell than thank
thanks that the their them then there these they thing things this those through to too trigger
triggers under until up upon us use used user users uses using ve very via want wants was way we
well were what whatever when whenever where whether which while who whom whose why will with within
without won would yes yet you your yours
"""
FILLER = frozenset(_FILLER.split())

_ENDINGS = (
    (re.compile(r"(?<=..)ies$|(?<=..)ied$"), "y"),
    (re.compile(r"(?<=..[^sui])s$"), ""),
    (re.compile(r"(?<=...)(i[sz]ation|i[sz]ing|i[sz]e[dr]?)$"), ""),
    (re.compile(r"(?<=....)(ation|ating|ated?|ator|ment|ness|ity|ive|ly|al|er)$"), ""),
    (re.compile(r"(?<=...)(ing|(?<!e)ed|(?<=..[st])ion)$"), ""),
    (re.compile(r"(?<=...)[ey]$"), ""),
    (re.compile(r"(?<=..)([b-df-hj-np-rtv-z])\1$"), r"\1"),
)


@lru_cache(maxsize=32_768)
def stem(word: str) -> str:
    """A form that a word shares with its inflections: "reviews" and "reviewing" give "review"."""
    for ending, replacement in _ENDINGS:
        word = ending.sub(replacement, word)
    return word


# Words that turn up in requests on any subject, so that sharing one proves little.
_EVERYDAY = """
able access across action actual add allow answer app apply approach area assist assistance
available back bad base based begin best better big bit bring build call case change check choose
clear close come common complete comprehensive consider content context correct create current day
decide define describe description detail detailed develop different discover easy effective enable
end ensure entire example exist experience explain explore fact fast feel few find first follow
form format free full general generate given good great group handle happen high hour idea identify
important improve info information input interest item keep kind know large last late latest lead
learn least less level life line list little live long lot low main mean minute month move multiple
name new next number offer old open option order output overview part particular people perform
person place plugin point popular prepare present problem process produce program purpose put
question quick read ready real reason receive recent related relevant request require result return
right run say search see select send sentence service set several share short show similar simple
single small specific start state step still suggest support system take talk task team term text
think three time today tool top topic try turn two type understand update value various view week
whole wonder word work world write year
"""
EVERYDAY = frozenset(map(stem, _EVERYDAY.split()))
