"""Turns a kernel's PTX into C++ for launch.h, one line for each.

Only what the kernels use is known. Anything else is refused, since a barrier or shared memory that
was passed over would leave a test that proves nothing.
"""

import re

#: What each instruction computes, once its sources are cast to its type, and the types it takes.
_COMPUTED = {
    "add": ("{0} + {1}", "s32 s64"),
    "sub": ("{0} - {1}", "s32 s64"),
    "neg": ("-{0}", "s32 s64"),
    "mul.lo": ("{0} * {1}", "s32 s64"),
    "mul.wide": ("u64({0}) * {1}", "u32"),
    "div": ("divide({0}, {1}, __LINE__)", "u32"),
    "min": ("{0} < {1} ? {0} : {1}", "s32 u64"),
    "and": ("{0} & {1}", "pred b32 b64"),
    "or": ("{0} | {1}", "pred b32 b64"),
    "xor": ("{0} ^ {1}", "pred b32 b64"),
    "not": ("invert({0})", "pred b32 b64"),
    "shl": ("shift_left({0}, {1})", "b32 b64"),
    "shr": ("shift_right({0}, {1})", "s32 u32 u64"),
    "selp": ("{2} ? {0} : {1}", "b32"),
    "mov": ("{0}", "pred u16 u32 u64"),
    "cvta.to.global": ("{0}", "u64"),
    "cvt.u16": ("u16({0})", "u32"),
    "cvt.u32": ("u32({0})", "u64"),
    "cvt.u64": ("u64({0})", "u32"),
    "setp.eq": ("{0} == {1}", "b32 s32 s64"),
    "setp.ne": ("{0} != {1}", "s32 s64"),
    "setp.lt": ("{0} < {1}", "u32 u64"),
    "setp.gt": ("{0} > {1}", "s16 s32 u32 u64"),
    "setp.ge": ("{0} >= {1}", "u32 u64"),
}
_SPECIAL = {"%tid.x": "thread", "%ctaid.x": "block"}
_ACCESS = re.compile(r"(ld|st)(?:\.global)?(\.v2)?\.(u8|u32|u64)")
#: The kernels never read their module's constants, and an operand that named one would be refused.
_WITHOUT_EFFECT = re.compile(
    r"|//.*|\.version .*|\.target .*|\.address_size 64|\.global .*;|\.maxntid \d+, 1, 1|[){}]"
    r'|\.pragma "nounroll";'
)


class Unknown(Exception):
    pass


def translate(ptx):
    """``__LINE__``, and so each of ThreadSanitizer's reports, counts the lines of the PTX."""
    lines = []
    for number, line in enumerate(ptx.splitlines(), 1):
        try:
            lines.append(_line(" ".join(line.split())))
        except Unknown:
            raise Unknown(f"line {number} has no translation: {line.strip()}") from None
    return '#include "launch.h"\n#line 1 "kernel.ptx"\n' + "\n".join(lines) + "\n}\n"


def accesses(ptx):
    """The numbers of the lines that touch memory."""
    lines = enumerate(ptx.splitlines(), 1)
    return {number for number, line in lines if re.search(r"\s(ld|st|atom)\.(?!param)", line)}


def _line(line):
    if _WITHOUT_EFFECT.fullmatch(line):
        return ""
    if re.fullmatch(r"\.visible \.entry \w+\(", line):
        return "void kernel(u32 block, u32 thread,"
    if found := re.fullmatch(r"\.param \.u64 (\w+)", line):
        return f"u64 {found[1]}) {{"
    if found := re.fullmatch(r"\.reg \.(pred|b16|b32|b64) %([a-z]+)<(\d+)>;", line):
        kind, name, count = found.groups()
        registers = (f"{name}{index} = {kind}(UNSET)" for index in range(int(count)))
        return f"{kind} {', '.join(registers)};"
    if found := re.fullmatch(r"\$(\w+):", line):
        return f"{found[1]}:;"
    if found := re.fullmatch(r"(?:@(%p\d+) )?([a-z][\w.]*) ?(.*);", line):
        guard, opcode, operands = found.groups()
        code = _instruction(opcode, re.findall(r"\{.*?\}|[^, ]+", operands))
        return f"if ({_register(guard)}) {{ {code} }}" if guard else code
    raise Unknown


def _instruction(opcode, operands):
    match opcode, operands:
        case "ret", []:
            return "return;"
        case "bra" | "bra.uni", [label]:
            return f"goto {label.removeprefix('$')};"
        case "ld.param.u64", [target, name]:
            return f"{_register(target)} = {name.strip('[]')};"
        case "atom.global.xor.b32", [target, place, value]:
            return (
                f"{_register(target)} = atomic_xor({_address(place)}, {_value(value)}, __LINE__);"
            )
        case _, [first, second] if found := _ACCESS.fullmatch(opcode):
            return _access(*found.groups(), first, second)
    name, _, kind = opcode.rpartition(".")
    formula, kinds = _COMPUTED.get(name, ("", ""))
    if kind not in kinds.split() or len(operands) != 1 + len(set(re.findall(r"{\d}", formula))):
        raise Unknown
    target, *sources = operands
    return f"{_register(target)} = {formula.format(*(f'{kind}({_value(s)})' for s in sources))};"


def _access(verb, is_pair, kind, first, second):
    registers, place = (first, second) if verb == "ld" else (second, first)
    registers = [_register(one) for one in registers.strip("{}").split(", ")]
    if len(registers) != (2 if is_pair else 1):
        raise Unknown
    right = "READ" if verb == "ld" else "WRITE"
    at = f"reach<{kind}>({_address(place)}, {len(registers)}, {right}, __LINE__)"
    form = "{1} = at[{0}];" if verb == "ld" else "at[{0}] = {1};"
    return f"{{ auto at = {at}; {' '.join(form.format(*one) for one in enumerate(registers))} }}"


def _register(operand):
    if not re.fullmatch(r"%(p|rs|r|rd)\d+", operand):
        raise Unknown
    return operand[1:]


def _value(operand):
    if re.fullmatch(r"0|-?[1-9]\d*", operand):
        return f"{operand}ull"
    return _SPECIAL.get(operand) or _register(operand)


def _address(operand):
    if not (found := re.fullmatch(r"\[(%rd\d+)(?:\+(-?\d+))?\]", operand)):
        raise Unknown
    return f"{_register(found[1])} + {_value(found[2] or '0')}"
