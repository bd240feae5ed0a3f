// This script fills the table of the base model and the adapters. The server searches and pages it.

const STATES = {
  base: "base model",
  device: "on the device",
  host: "in host memory",
  disk: "on disk",
  unread: "not used yet",
  copying: "being copied",
  unusable: "unusable",
  unloaded: "unloaded",
};
const REFUSALS = {
  queue: "by --max-queue",
  adapter_queue: "by --max-queue-per-adapter",
  max_requests: "by a tenant's max_requests",
  invalid: "as invalid",
};

class ModelTable {
  // `onChange` is called when the reader asks for other rows, or chooses a model to try.
  constructor(onChange) {
    this.page = 0;
    this.chosen = null;
    const turnTo = (page) => {
      this.page = Math.max(0, page);
      onChange();
    };
    $("search").oninput = $("show").onchange = $("sort").onchange = () => turnTo(0);
    $("previous").onclick = () => turnTo(this.page - 1);
    $("next").onclick = () => turnTo(this.page + 1);
    $("rows").onclick = (event) => {
      if (!event.target.matches("button")) return;
      this.chosen = event.target.value;
      $("commands").scrollIntoView({ block: "nearest" });
      onChange();
    };
  }

  get query() {
    return { search: $("search").value, show: $("show").value, sort: $("sort").value, page: this.page };
  }

  // `asked` is the query that these rows answer. The reader may have turned the page since.
  show(models, asked) {
    if (asked.page === this.page) this.page = models.page;
    const counts = [
      models.listed ? counted(models.adapters, "adapter") : "The adapter folders are being listed",
      models.unusable && `${whole(models.unusable)} unusable`,
      models.unchecked && `${whole(models.unchecked)} not checked yet`,
    ];
    fill($("census"), `${counts.filter(Boolean).join(", ")}. Figures cover the last minute.`);
    fill($("rows"), ...models.rows.map(modelRow));
    $("no-match").hidden = models.rows.length > 0;
    $("no-adapters").hidden = models.adapters > 0 || !models.listed;
    $("pager").hidden = models.pages === 1;
    fill($("page-number"), `Page ${whole(models.page + 1)} of ${whole(models.pages)}`);
    $("previous").disabled = models.page === 0;
    $("next").disabled = models.page === models.pages - 1;
  }
}

function modelRow(row) {
  const { usage } = row;
  const name = row.status === "base" ? BASE : row.name;
  // Only a model in use takes a colour, so that the few distinct ones go to those in the chart.
  const colour = row.share || colours.has(name) ? colourOf(name) : "var(--line)";
  const model = modelCell(row, colour);
  let figures = [shareCell(row, colour), waitCell(usage), flightCell(row)];
  // A reason is long, and takes the room of the figures that an unusable adapter lacks.
  if (row.error && figures.every((figure) => !figure.hasChildNodes())) {
    model.colSpan += figures.length;
    figures = [];
  }
  const usable = !["unusable", "unloaded", "copying"].includes(row.status);
  const tryIt = Object.assign(element("button", "Try"), { value: row.name, ariaLabel: `Try ${row.name}` });
  return keyed(`name ${name}`, element("tr", model, ...figures, refusalsCell(usage), cell("try", "", usable && tryIt)));
}

function modelCell(row, colour) {
  const state = element("small.state", STATES[row.status] + (row.pinned ? ", pinned" : ""));
  state.dataset.state = row.status;
  const title = element("p", swatch(colour), element("span.name", row.name), " ", state);
  return cell("model", "", title, row.error && element("p.reason", ...withFlags(row.error)));
}

function shareCell({ share, usage }, colour) {
  const bar = swatch(colour);
  bar.style.width = `${100 * share}%`;
  const figure = element("p", element("b", percent(share)), element("span.meter", bar));
  const tokens = element("small", `${whole(usage.prompt_tokens)} in, ${whole(usage.completion_tokens)} out`);
  return cell("share", "Share of tokens", share && figure, share && tokens);
}

function waitCell({ waits, wait_seconds, longest_wait }) {
  const mean = waits && element("p", element("b", duration(wait_seconds / waits)), " on average");
  const longest = waits && element("small", `longest ${duration(longest_wait)}`);
  return cell("wait", "Wait for first token", mean, longest);
}

function flightCell({ in_flight, queued, oldest_wait }) {
  const running = in_flight - queued;
  const counts = [running && `${whole(running)} running`, queued && `${whole(queued)} waiting`];
  const longest = queued && element("small", `one has waited ${duration(oldest_wait)}`);
  return cell("flight", "In flight", in_flight && element("p", counts.filter(Boolean).join(", ")), longest);
}

function refusalsCell({ refusals, errors }) {
  const line = (count, cause) => keyed(cause, element("p", element("b", whole(count)), ...withFlags(` ${cause}`)));
  const lines = Object.keys(refusals).sort().map((reason) => line(refusals[reason], REFUSALS[reason]));
  return cell("refusals", "Refusals", ...lines, errors && line(errors, "failed"));
}

// A narrow screen has no table head, and shows each cell's label instead.
function cell(kind, label, ...children) {
  const node = element(`td.${kind}`, ...children);
  if (label) node.dataset.label = label;
  return node;
}
