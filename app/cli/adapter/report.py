"""This module prints what `adapter verify` found, and what to do about it."""

from app.cli.adapter.verdict import BASE_ERROR_FACTOR, MOST_QUANTIZATION_ERROR, Report

_VERDICTS = {
    "adapter": "The server matches the adapter.",
    "base": "The server matches the bare base model: it is ignoring the adapter.",
    "neither": "The server matches neither the adapter nor the base model.",
    "both": "Cannot tell: on these prompts the adapter answers as the base model does. "
    "Pass --prompt with text like its training data.",
}
_HIDDEN_BY_QUANTIZATION = (
    "Cannot tell: on these prompts quantisation changes the answers about as much as the adapter "
    "does. Pass --prompt with text like its training data, and --chat if it was trained on chats."
)
_RESCALING = (
    "If the server has the right adapter and its base was quantised with AWQ or SmoothQuant, their "
    "rescaling is the likely cause. Serve a copy that is not rescaled, such as plain FP8, or "
    "train the adapter on the served checkpoint."
)


def show_report(report: Report) -> None:
    for comparison in report.comparisons:
        print(f"prompt   {comparison.prompt!r}")
        print(f"  server   {comparison.server!r}")
        print(f"  adapter  {comparison.adapter!r}")
        print(f"  base     {comparison.base!r}")
        if comparison.prompt_fault:
            print(f"  The prompt's token ids differ: {comparison.prompt_fault}.")
    count = sum(len(comparison.completion) for comparison in report.comparisons)
    print(
        f"\nMean log-probability error over {count} tokens: {report.adapter_error:.4f} against the "
        f"adapter, {report.base_error:.4f} against the base model; {report.tolerance:.4f} allowed."
    )
    print(*_explain_base(report), *report.notes, _verdict(report), sep="\n")
    if any(comparison.prompt_fault for comparison in report.comparisons):
        print("But it tokenizes prompts differently. Check its BOS token and chat template.")


def _verdict(report: Report) -> str:
    if report.match == "both" and report.quantization and report.base_differs:
        return _HIDDEN_BY_QUANTIZATION
    return _VERDICTS[report.match]


def _explain_base(report: Report) -> list[str]:
    """Say how much of the error is due to the server's base model, and what may cause the rest."""
    error, lines = report.served_base_error, []
    if report.quantization:
        lines.append(f"The server is quantised: {report.quantization}.")
    if error is None:
        return lines
    if report.quantization or report.base_differs:
        lines.append(f"With no adapter, the server's error is {error:.4f}.")
    if error > MOST_QUANTIZATION_ERROR:
        lines.append("That is more than quantisation explains. Check --model.")
    elif report.quantization and report.match == "neither" and not report.wrong_scale:
        if report.adapter_error > BASE_ERROR_FACTOR * error:
            lines.append(f"That does not explain the adapter's error. {_RESCALING}")
    elif report.quantization and report.base_differs:
        lines.append("A fault in the adapter that changes the answers by less cannot be seen.")
    elif report.base_differs:
        lines.append(
            "So its base is quantised, or is not the model in --model. If it is quantised, allow "
            f"for that with --tolerance {BASE_ERROR_FACTOR * error:.2g}."
        )
    return lines
