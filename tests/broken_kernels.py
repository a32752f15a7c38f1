"""Kernels that are broken on purpose, by editing their C source, to measure what the output check can see."""

import pickle
import re
from dataclasses import replace

from tinygrad import Device

from autotune.compiler.codegen import parts

LOOP = r"for \(int ({}idx\w+) = 0; \1 < (\d+); \1\+\+\) \{{"
# Each gives the loop's new number of turns, and the iteration that turn `t` makes, from the old number `n`.
REDUCED_LOOP = {
    "drops its last iteration": ("n - 1", "t"),
    "drops its first iteration": ("n - 1", "t + 1"),
    "drops a middle iteration": ("n - 1", "t + (t >= n / 2)"),
    "makes its first iteration in place of its last": ("n", "t % (n - 1)"),
    "repeats its last iteration": ("n + 1", "t - (t == n)"),
    "repeats its first iteration": ("n + 1", "t % n"),
}
OUTPUT_LOOP = {
    "skips its last output": ("n - 1", "t"),
    "skips its first output": ("n - 1", "t + 1"),
}
RECIPE_DAMAGES = {
    "drops its last term": (LOOP.format("R"), r"for (int \1 = 0; \1 < \2 - 1; \1++) {"),
    "skips its last output": (LOOP.format("L"), r"for (int \1 = 0; \1 < \2 - 1; \1++) {"),
    "stops a loop one short": (r"(?s)(.*; i\d < [^;]+);", r"\1 - 1;"),
    "stops a remainder one short": (
        r"(?s)(.*const int (?:term|start) = \d+;.*?; lane < \d+)(?=;[^}]*_term\()",
        r"\1 - 1",
    ),
    "cuts a block short": (r"(_count = LEAST\(\d+, \d+)", r"\1 - 1"),
    "forgets the earlier blocks of terms": (r"if \(i\d_first\)", "if (0)"),
    "repeats the row before the last": (r"(LEAST\((?:row|column)(?: \+ \w+)?, [^;]+)\);", r"\1 - 1);"),
    "joins all lanes but one": (r"(lane < \d+)(; lane\+\+\) \{\n *joined)", r"\1 - 1\2"),
    "leaves out its last whole step": (r"(\+ \d+ <= \d+)", r"\1 - 16"),
    "drops its last step": (r"(step < \d+)(; step\+\+\) \{\n *vector\* activations)", r"\1 - 1\2"),
    "meets the wrong activations": (r"activations\[0\]", "activations[1]"),
    "groups tokens of different experts": (r"(> \d+) \|\| [^{]*\[request\]\)+ \{", r"\1) {"),
    "leaves the last token out of its group": (r"(; request < [^;]+);", r"\1 - 1;"),
    "drops a panel's last terms": (r"; term < depth;", "; term < depth - 8;"),
    "gives a token its neighbour's activations": (r"ours\[1\]", "ours[0]"),
    "drops a window's last tap": (r"(value\d+ < \d+)(; value\d+\+\+\) \{\n *float\* \w+ = image)", r"\1 - 1\2"),
    "keeps the first block's weights": (r"if \([^;{]* != weights_block\)", "if (weights_block < 0)"),
    "skips its last row": (r"(if \(row < \d+)", r"\1 - 1"),
    "scatters one short of a block's end": (r"(if \(\(unsigned long\)\w+ < \d+)", r"\1 - 1"),
    "scatters an index that is out of range": (
        r"if \(\(unsigned long\)(\w+) < (\d+)\)",
        r"\1 = (unsigned long)\1 % \2;",
    ),
    "keeps only the last term of a repeated index": (r"(?m)^( *)scatter0_term\((.*?), ", r"\1*(\2) = 0; \g<0>"),
    "scatters all but the last term": (r"(; i0 < \d+)(; i0\+\+\) \{\s*\{\s*long)", r"\1 - 1\2"),
    "gathers nothing at index 0": (r"\(-1l<(alu\d+)\)", r"(0l<\1)"),
    "gathers nothing at the last index": (r"(\(alu\d+<\d+l)\)", r"\1-1)"),
    "copies a piece with another's code": (r"(?m)^( +move)0\((.*)\);", r"\g<1>1(\2);"),
    "leaves a piece out": (r"(?m)^ +move2\(.*\);", ""),
    "overwrites with all but the last index": (r"(index < \d+)", r"\1 - 1"),
    "lets the first of equal indices win": (r"int index = 0; index < (\d+); index\+\+", r"int index = \1; index--;"),
    "starts a running result at one": (r"scan0_start\((scan0_result[^;]*)\);", r"*(\1) = 1;"),
    "misplaces a scan's last rows": (r"(const int start = \d+)(;\s*float scan0)", r"\1 - 1\2"),
    "takes a colliding key for its own": (r"if \(\(value\d+ != value\d+\) < 1\) \{\s*break", "{ break"),
    "leaves a term out of the table": (r"taken = 0", "taken = 1"),
    "looks up before its own term is in": (r"(taken < LEAST\(\w+)", r"\1 - 1"),
    "transposes two lanes wrongly": (r"(?s)(void transpose.*?shufflevector\(\w+, \w+, )0, (\d+)", r"\g<1>\2, 0"),
}
TRANSPOSED_DAMAGES = {
    "starts a phase at the wrong tap": (r"(= \(\d+ - value\d+)\) % ", r"\1 + 1) % "),
    "leaves out the last phase": (r"(value\d+ < )2(; value\d+\+\+)", r"\g<1>1\2"),
    "has ones for its padding": (r"(image\[at\] = )0", r"\g<1>1"),
}
UNPACKING_DAMAGES = {
    "loses a mask's top bit": (r"&\(\(unsigned \w+\)\((\d+)u\)", lambda mask: int(mask) >> 1),
    "loses a mask's lowest bit": (r"&\(\(unsigned \w+\)\((\d+)u\)", lambda mask: int(mask) - 1),
    "shifts too little": (r"(?:<<|>>)\(\(unsigned \w+\)\((\d+)u\)", lambda shift: int(shift) - 1),
    "takes the wrong part of a byte": (r"\?\(\(unsigned char\)\((\d+)u\)", lambda divisor: int(divisor) // 2),
    "reads the byte before": (r"unsigned char val\d+ = .*\+(\d+)\)\)\);", lambda place: int(place) - 1),
    "has an offset that is one off": (r"\(signed char\)\(-(\d+)\)", lambda offset: int(offset) - 1),
    "adds its offset": (r"\)\)(-)\(\(", lambda sign: "+"),
}
WORKGROUP_DAMAGES = {  # of OpenCL source
    "misses its first barrier": (r"barrier\(\w+\);", ""),
    # pocl puts a barrier of its own before a loop, so the loop that follows is unrolled.
    "misses its last barrier": (r"(?s)(.*)barrier\(\w+\);(.*?)for", r'\1\2_Pragma("unroll") for'),
    "drops its last turn": (LOOP.format("R"), r"for (int \1 = 0; \1 < \2 - 1; \1++) {"),
    "leaves out a thread's partial sum": (r"(?s)(.*barrier.*?for \(int Ridx\w+ = )0", r"\g<1>1"),
    "has every thread take the first one's share": (r"get_local_id\(0\)", "(get_local_id(0) & ~1)"),
    "skips its last workgroup": (r"get_group_id\(0\)", "(get_group_id(0) % (get_num_groups(0) - 1))"),
    "takes the wrong byte of a word": (r">>24u", ">>16u"),
}
ROUNDING_DAMAGES = {  # by type. Each moves a value by a bit or two, which no tolerance can see
    "float32": {
        "regroups a product": (r"\((val\d+)\*(val\d+)\*(val\d+)\)", r"(\1*(\2*\3))"),
        "takes a factor into a sum": (r"\((val\d+\*val\d+)\*(val\d+)\)", r"((\1+1.0f)*\2-\2)"),
    },
    "float16": {"rounds half of a product": (r"\((val\d+\*val\d+)\*(val\d+)\)", r"((__fp16)(\1)*\2)")},
    "bfloat16": {"rounds towards zero": (r"\+32767u", "")},
}
ATTENTION_DAMAGES = {  # of both forms, then of the one for many queries, then of the one that splits its keys
    "has a rough exponential": (r"2\.402264791e-1f", "2.2e-1f"),
    "drops the last key": (r"(key_count = LEAST\(\d+, \w+)", r"\1 - 1"),
    "leaves its weights undivided": (r"float scale = [^;]+;", "float scale = 1.0f;"),
    "leaves its mask out": (r"(\n *)find_score\((&(?:scores|turned)[^,]+),.*", r"\1*(\2) *= 0.2236068f;"),
    "leaves earlier sums under their old peak": (r"(sums \+ strip[^=\n]+= [^\n]+\]) \* value\d+", r"\1"),
    "leaves earlier totals under their old peak": (r"(totals \+ strip[^=\n]+= [^\n]+\]) \* value\d+", r"\1"),
    "skips a block if its last key is masked": (r"is_hidden & low", "is_tame & low"),
    "skips its last query": (r"(query_count = LEAST\(\d+, \w+)", r"\1 - 1"),
    "joins its runs under their own peaks": (r"(\] \+= state\[\w+\]) \* fade", r"\1"),
    "forgets to fade within a run": (r"(\] = state\[[^\]]+\]) \* fade", r"\1"),
    "leaves out its first run": (r"int run_number = 0", "int run_number = 1"),
    "counts the keys past the end": (r"scores\[row\] = -__builtin_inff\(\);", ""),
}
EFFORTS = "brief", "thorough"
DAMAGES = [*REDUCED_LOOP, *OUTPUT_LOOP]
KERNELS = ["sum", "max", "min", "argmax", "count", "all", "hinge", "product", "matmul with bias", "comparison"]
UNHARMED_BY_REPEATS = {"max", "min", "argmax", "all"}


def passes(check, program):
    """Both a worker's check and the one before a first use."""
    return [check.why_wrong(program, effort) for effort in EFFORTS] == ["", ""]


def escapes(check, programs):
    """The names of those broken programs that one of the two checks lets through."""
    return [
        (name, effort) for name, each in programs.items() for effort in EFFORTS if not check.why_wrong(each, effort)
    ]


def damages_of(kernel):
    return [each for each in DAMAGES if not ("repeats" in each and kernel in UNHARMED_BY_REPEATS)]


def damaged(program, damage):
    """`program` has no opts, so that each axis is one plain loop."""
    turns, iteration = (REDUCED_LOOP | OUTPUT_LOOP)[damage]
    loop = LOOP.format("R" if damage in REDUCED_LOOP else "L")
    return edited(program, loop, rf"for (int t = 0, n = \2; t < {turns}; t++) {{ int \1 = {iteration};")


def of_recipe(program):
    """By name, each way to damage it: a part's loop drops an iteration, or an edge of a vector kernel is off."""
    found = {}
    for at, part in enumerate(parts.each(pickle.loads(program.payload))):
        for name, (pattern, replacement) in RECIPE_DAMAGES.items():
            if re.search(pattern, part.src[2].arg):
                found[f"part {at}: {name}"] = edited(program, pattern, replacement, at, everywhere=True)
    return found


def of_transposed_convolution(program):
    """By name, each way to damage a `stencil` with a stride of 2."""
    return {name: edited(program, *damage, everywhere=True) for name, damage in TRANSPOSED_DAMAGES.items()}


def of_attention(program):
    """By name, each way to damage attention in one pass that applies to this form of it."""
    fitting = {name: damage for name, damage in ATTENTION_DAMAGES.items() if re.search(damage[0], program.source)}
    return {name: edited(program, *damage, everywhere=True) for name, damage in fitting.items()}


def out_of_lockstep(program):
    """Keeps pocl from running a kernel's threads as the lanes of one vector, which would hide a missing barrier."""
    return edited(program, "__local float buf", "__local volatile float buf", everywhere=True, compile_=str.encode)


def of_workgroups(program):
    """By name, each way to damage a kernel on CL whose threads share their sums."""
    return {name: edited(program, *damage, compile_=str.encode) for name, damage in WORKGROUP_DAMAGES.items()}


def of_rounding(program, dtype, compile_=None):
    """By name, each way to round a product of three loads otherwise. `program` has no opts."""
    damages = ROUNDING_DAMAGES[dtype].items()
    return {name: edited(program, *damage, everywhere=True, compile_=compile_) for name, damage in damages}


def of_unpacking(program):
    """Each way to get one number wrong in a kernel with no opts that unpacks weights."""
    found = {}
    for name, (pattern, change) in UNPACKING_DAMAGES.items():
        for match in re.finditer(pattern, program.source):
            before = re.escape(program.source[: match.start(1)])
            label = f"{name} at {program.source[match.start() - 20 : match.end()]!r}, {match.start()}"
            found[label] = edited(program, rf"\A({before}){re.escape(match[1])}", rf"\g<1>{change(match[1])}")
    return found


def edited(program, pattern, replacement, part=0, everywhere=False, compile_=None):
    built = pickle.loads(program.payload)
    lowered = parts.each(built)[part]
    source, count = re.subn(pattern, replacement, lowered.src[2].arg, count=0 if everywhere else 1)
    assert count, program.source
    changed = (
        lowered.src[2].replace(arg=source),
        lowered.src[3].replace(arg=(compile_ or Device["CPU"].compiler.compile)(source)),
    )
    built = parts.changed(built, lambda each: each.replace(src=(*each.src[:2], *changed)) if each is lowered else each)
    return replace(program, code=str(hash(source)), source=source, payload=pickle.dumps(built))
