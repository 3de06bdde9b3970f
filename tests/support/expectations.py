"""What each case of a suite is expected to give, kept in a JSON file. A case that does worse fails its suite."""

import json

FROM_WORST = ("wrong", "no reference", "refused", "flagged", "right")


def faults(found, expected, has_same_source):
    """Another release of the cases' source has other cases, so there one may be new or lose its reference."""
    problems = []
    for name, word in found.items():
        least = expected.get(name, "right" if has_same_source else "no reference")
        is_excused = word == "no reference" and not has_same_source
        if FROM_WORST.index(word) < FROM_WORST.index(least) and not is_excused:
            problems.append(f"{name} is {word}, and is expected to be {least}")
    return problems


def judge(file, source, found, all_names, store=False):
    """Prints and returns the faults. `source` names the release that the cases come from. "Wrong" is never stored."""
    stored = json.loads(file.read_text())
    if store:
        known = stored["cases"] | {name: word for name, word in found.items() if word != "wrong"}
        stored = {"source": source, "cases": {name: known[name] for name in sorted(all_names) if name in known}}
        file.write_text(json.dumps(stored, indent=0) + "\n")
    problems = faults(found, stored["cases"], stored["source"] == source)
    for problem in problems:
        print(problem)
    if better := [name for name, word in found.items() if word == "right" and stored["cases"].get(name, word) != word]:
        print(f"Better than expected, so run with --store: {', '.join(better)}")
    return problems
