"""What the guards know of English, as plain lists of words."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _groups(text: str) -> list[list[str]]:
    """A group to a line, or to a semicolon, with commas between its members."""
    lines = filter(str.strip, text.replace(";", "\n").splitlines())
    return [[member.strip() for member in line.split(",")] for line in lines]


CONTRACTIONS = {
    **dict.fromkeys(("can't", "cant", "cannot"), "can not"),
    **dict.fromkeys(("won't", "wont"), "will not"),
    **{
        f"{verb}{ending}": f"{verb} not"
        for verb in _words("do does did is are was were has have had could would should must need")
        for ending in ("n't", "nt")
    },
    **dict.fromkeys(("i'm", "im"), "i am"),
    **dict.fromkeys(("i've", "ive"), "i have"),
    **dict.fromkeys(("what's", "whats"), "what is"),
    **{f"{word}'s": f"{word} is" for word in _words("it that there where who how when why he she")},
    **dict.fromkeys(("unable", "impossible"), "can not"),
}
ENDINGS = {"'s": "", "'ve": "have", "'re": "are", "'ll": "will", "'d": "would"}

# A question with none of these is not taken for English.
COMMON = _words("""
    the is are were been does did have has had can could would should my your you it this that
    there how what why when where which who with and not please i
""")

# With any of these, a question is about a text, and each word of that text counts.
ABOUT_WORDING = _words("""
    translate translation spell spelling spelled rewrite rephrase paraphrase proofread grammar
    grammatical grammatically rhyme rhymes pronounce sentence phrase word words letters syllables
    write repeat uppercase lowercase capitalize punctuate regex summarize summarise
""")

# They say nothing about what is wanted.
FILLERS = _words("""
    a an the be been being having it its itself that this these those there here any some please
    pls kindly hi hello hey thanks just really actually exactly simply basically even quite very
    so well also currently yet still already somehow maybe perhaps possibly apparently recently ok
    okay oh sorry curious of as would want possible now something thing then but because if
""")
POLITE_PHRASES = _groups("""
    thank you, good morning, good afternoon, good evening, excuse me, at all, for some reason
    can you tell me, could you tell me, would you tell me, will you tell me, tell me
    can you please tell me, could you please tell me, let me know, can you let me know
    do you know, i want to know, i need to know, i would like to know, i wanted to know
    i was wondering, i am wondering, i wonder, i have a question, quick question
    can you explain, could you explain, can you please explain, please explain, explain to me
    can you help, could you help, can you please help, can you help me, could you help me
    can you please help me, please help, please help me, i need help, please advise
    i think, i believe, i noticed, i notice, i have noticed, it seems, it looks like, seems like
    seems to, seem to, it appears, appears to, in order, go about, i do not understand
    what is going on, what is happening, what is wrong, what happened, what gives
    what should i do, what do i do, what can i do, what do i need to do, what now
    kind of, kinds of, type of, types of, sort of, sorts of, right now
    how do i do that, how can i do that, how do i do this, how can i do this, is that possible
""")

# Within a group, each stands for the first.
SYNONYMS = _groups("""
    can, could, able to, possible to, possible for me to, there a way to, there any way to
    can, allowed to, there a way i can, there any way i can, there a way for me to
    how, what is the way to, what are the steps to, what is the process to, what steps
    how, what is the process for, what is the procedure for, what is the procedure to
    how, what do i need to do to, what do i have to do to, what should i do to, show me how
    why, how come, what is the reason, there a reason, there a reason why, for what reason
    why, reason why, the reason why
    what, which; who, whom; i, me, myself, we, us; my, mine, our; your, yours
    i, i need to, i want to, i would like to, i would like, i wish to, i am trying to
    he, him, his; she, her, hers; they, them, their; someone, somebody; anyone, anybody
    not, no; unwilling, not want; must, have to, has to, need to, do i need to, do i have to
    is, am, are, do, does; was, were, did, had; has, have; may, might
    to, into, onto; in, on, at; with, via
    get, got, gotten, obtain, acquire, receive; buy, bought, purchase; begin, began, start
    change, modify, alter, edit, update; turn, switch; request, ask for
    several, a few, a couple of; how, how do you, how does one
    choose, chose, select, pick; fix, repair, resolve, solve
    find, found, locate; see, saw, seen, view; use, utilize; need, require; try, attempt
    appear, show up, shows up, showing up, showed up, shown up, show, shown
    help, assist, assistance; problem, issue, trouble, difficulty; error, mistake
    wrong, incorrect, not correct, not right; right, correct; extra, additional
    big, large; fast, quick, quickly; usually, normally, typically, generally
    fee, charge, cost; money, funds; reject, decline, deny, refuse; allow, permit
    delete, remove, erase; login, log in, sign in, log on; logout, log out, sign out, log off
    signup, sign up, register; setup, set up; email, e mail; phone, telephone
    app, application; info, information; photo, picture, image; movie, film; car, automobile
    child, children, kid; doctor, physician; reply, respond; talk, speak
    near, nearby; nearest, closest; abroad, overseas; twice, two times; maximum, max
    take, took, taken; make, made; give, gave, given; go, went, gone; come, came
    pay, paid, payment; send, sent; lose, lost; steal, stole, stolen; keep, kept
    forget, forgot, forgotten; withdraw, withdrew, withdrawn, withdrawal; freeze, froze, frozen
    break, broke, broken; write, wrote, written; sell, sold; spend, spent; eat, ate, eaten
    deliver, delivery; verify, verification
""")

ASKING = _words("what how why when where who whose whether")
TENSES = _words("is was has will")
MODALS = _words("can should must may")
PERSONS = _words("i you they someone anyone")
PREPOSITIONS = _words("to from in with by for about")
CLAUSE_OPENERS = _words("and or but if because")
GRAMMAR = FILLERS.union(
    ASKING, TENSES, MODALS, PERSONS, PREPOSITIONS, CLAUSE_OPENERS, ["my", "your"]
)

# Any of these may be added to a question, but none can stand in for another word.
WEAK = _words("get make use go come take try see appear find put need help know usually like think")

# One question may have a word of a group where the other has none. But if each has one that the
# other lacks, they ask different things, however the rest of them is worded.
OPPOSITES = _groups("""
    when, where, who, why; can, should, must; my, your
    in, off, out; up, down; over, under; above, below; before, after, during; left, right
    more, less, fewer; most, least; first, last, next, previous; early, late; always, sometimes
    high, low; big, small; long, short; fast, slow; hot, cold; old, new, young; cheap, expensive
    higher, lower; bigger, smaller; larger, smaller; longer, shorter; older, newer, younger
    highest, lowest; largest, smallest; longest, shortest; oldest, newest, youngest
    good, bad; best, worst; better, worse; right, wrong; true, false; same, different
    maximum, minimum; physical, virtual, digital; public, private; online, offline
    north, south, east, west; today, tomorrow, yesterday; morning, evening, night
    second, minute, hour, day, week, month, year; daily, weekly, monthly, yearly
    open, close; begin, stop, end, pause; add, delete; create, delete; allow, reject, block
    accept, reject; approve, reject; raise, lower; increase, decrease, reduce; buy, sell
    send, get; deposit, withdraw; credit, debit; lend, borrow
    win, lose; find, lose; gain, lose; pass, fail; join, leave; arrive, depart, leave
    login, logout; upload, download; import, export; upgrade, downgrade; push, pull
    appear, hide; read, write; include, exclude; domestic, international; gross, net
""")
NEGATING_PREFIXES = ("un", "non", "dis", "de", "in", "im", "il", "ir", "mis", "anti", "re")

# These are never in one question only, however like each other the two may be.
DECISIVE = _words("""
    not never without none nobody neither nor non un anti except unless instead unwilling
    hardly barely rarely few until off against he she twice half dozen quarter minus negative
    zero two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand million billion
    stop avoid prevent quit cancel undo reverse disable fail lack reject delete free hide skip
    ignore exclude wrong false fake opposite
""")
