// This script polls dashboard/data and fills the page.

const POLL_MS = 500;
// Anything older than this many seconds is shown with its age.
const RECENT_SECONDS = 5;
const TREND_POINTS = 120;

const trends = { ratio: [], rate: [], waiting: [], kv: [] };
let pollNow = () => {};
let state = null;
let answeredAt = 0;
const chart = new Chart();
const table = new ModelTable(() => pollNow());

function tile(id, figure, notes, value, ceiling) {
  fill($(id), figure);
  fill($(`${id}-note`), ...notes.map((note) => element("p", note)));
  const trend = (trends[id] = [...trends[id], value].slice(-TREND_POINTS));
  const top = Math.max(ceiling, ...trend);
  const pitch = 120 / Math.max(1, trend.length - 1);
  const line = trend.map((v, index) => `${index * pitch},${29 - (27 * v) / top}`).join(" ");
  const shape = (tag, points) => {
    const node = document.createElementNS($(`${id}-trend`).namespaceURI, tag);
    node.setAttribute("points", points);
    return node;
  };
  fill($(`${id}-trend`), shape("polygon", `0,30 ${line} 120,30`), shape("polyline", line));
}

function showTiles() {
  const { load, engine, passes } = state;
  const { latest, age, tokens_per_second: rate } = passes;
  if (latest.passes) {
    const mean = (total) => total / latest.passes;
    const [ratio, old] = [mean(latest.requests), age > RECENT_SECONDS];
    const mix = latest.adapters === null ? "" : `, ${mean(latest.adapters).toFixed(1)} adapters`;
    const batch = old ? `Measured ${ago(age)}` : `${mean(latest.sequences).toFixed(1)} sequences${mix}`;
    const overall = `${passes.ratio_since_start.toFixed(2)} since start`;
    tile("ratio", ratio.toFixed(2), [batch, overall], old ? 0 : ratio, 2);
    const pace = [`${duration(mean(latest.seconds))} a pass`, old && `The last was ${ago(age)}`];
    tile("rate", whole(rate), pace, rate, 1);
    $("ratio").classList.toggle("old", old);
  } else {
    tile("ratio", "–", ["No pass yet"], 0, 2);
    tile("rate", "0", ["No pass yet"], 0, 1);
  }
  const queue = [`${whole(state.in_flight - state.queued)} running`, `Room for ${whole(state.max_queue)} to wait`];
  tile("waiting", whole(state.queued), queue, state.queued, 4);
  const kvSize = engine.kv_cache_tokens
    ? `${whole(load.kv_usage * engine.kv_cache_tokens)} of ${whole(engine.kv_cache_tokens)} tokens`
    : "Size not reported";
  tile("kv", percent(load.kv_usage), [kvSize], load.kv_usage, 1);
}

function finding(label, { title, text, level }, when) {
  const words = element("p", element(`strong.${level}`, title), " ", element("span", ...withFlags(text)));
  return element("div.finding", element("h2", label), words, element("small", when));
}

function showActivity(activity) {
  fill($("activity"), finding("Now", activity));
}

function showLimits() {
  const isOld = (limit) => limit.age > RECENT_SECONDS;
  const rows = state.limits.toSorted((a, b) => isOld(a) - isOld(b)).map((limit) => {
    const old = isOld(limit);
    const row = finding(old ? "Last limit" : "Limiting now", limit, old && ago(limit.age));
    row.classList.toggle("old", old);
    return keyed(limit.title, row);
  });
  fill($("limit"), ...rows);
}

function showTier(id, used, budget) {
  const tier = state.tiers[id];
  const part = (selector) => $(id).querySelector(selector);
  const cap = id === "device" ? state.engine.max_loras : null;
  const count = cap ? `${tier.count} of ${counted(cap, "place")}, ` : "";
  fill(part(".usage"), count + bytes(used) + (budget ? ` of ${bytes(budget)}` : ""));
  const parts = tier.adapters.map((adapter) => [colourOf(adapter.name), adapter.nbytes]);
  const unlisted = Math.max(0, used - sum(parts, ([, size]) => size));
  parts.push(["var(--muted)", unlisted]);
  const segments = parts.map(([colour, size]) => {
    const segment = swatch(colour);
    segment.style.width = `${(100 * size) / (budget || used || 1)}%`;
    return segment;
  });
  fill(part(".meter"), ...segments);
  const lookups = tier.hit + tier.miss;
  const hits = `${percent(tier.hit / lookups)} hits in ${counted(lookups, "look-up")}`;
  fill(part(".note"), lookups ? `${hits}, ${counted(tier.eviction, "eviction")}` : "No look-ups yet");
  const chips = tier.adapters.map(({ name, info, pinned }) =>
    chip(name, [info.ranks.length && `r${info.ranks.join("/")}`, pinned && "pinned"].filter(Boolean).join(", ")),
  );
  const more = tier.count - chips.length;
  if (more) chips.push(element("li", element("small", `${whole(more)} more`)));
  if (id === "host" && unlisted && !more && state.tiers.device.count) {
    chips.push(element("li", swatch("var(--muted)"), element("small", "copies of those on the device")));
  }
  fill(part("ul"), ...chips);
}

function showStatus(status) {
  $("status").dataset.state = status;
  fill($("status"), status);
}

function show(asked) {
  const { engine, load } = state;
  fill($("model"), state.model);
  const facts = [`${engine.name} engine`, engine.device, engine.dtype];
  if (engine.quantization) facts.push(engine.quantization);
  if (engine.kv_cache_dtype === "fp8") facts.push("FP8 KV cache");
  fill($("engine"), facts.join(" · "));
  $("figures").hidden = $("limit").hidden = false;
  $("figures").classList.remove("stale");
  showStatus(state.status);
  showActivity(state.activity);
  showLimits();
  showTiles();
  chart.update(state);
  table.show(state.models, asked);
  showCommands(table.chosen ?? state.model, state.needs_key);
  showTier("device", load.device_bytes, engine.adapter_bytes);
  showTier("host", load.host_bytes, engine.adapter_host_bytes);
}

// Say why there are no fresh figures. `error` is the server's own, if it answered at all.
function showAbsence(error) {
  const last = state ? ` The figures below are from ${ago(clock() - answeredAt)}.` : "";
  const report = (status, level, title, text) => {
    showStatus(status);
    showActivity({ title, text: text + last, level });
  };
  $("limit").hidden = true;
  $("figures").classList.add("stale");
  chart.show();
  if (error?.code === "server_starting") {
    report("starting", "warn", "Starting", "The model is loading. The server's log shows each stage.");
  } else if (error?.message) {
    report("unavailable", "bad", "Unavailable", error.message);
  } else if (state?.status === "failed") {
    // The server exits seconds after its engine, and the cause must outlast it here.
    report("failed", "bad", state.activity.title, `${state.activity.text} It no longer answers.`);
  } else if (state && state.status !== "ready") {
    report("unreachable", "bad", "Stopped", "The server was shutting down, and no longer answers.");
  } else {
    report("unreachable", "bad", "No answer", "The server has stopped, or cannot be reached from here.");
  }
}

while (true) {
  const asked = table.query;
  // A change that the reader makes during a poll ends the pause after it.
  const changed = new Promise((resolve) => (pollNow = resolve));
  const query = new URLSearchParams({ after: chart.stepCount, ...asked });
  const { data, error } = await fetchJson(`dashboard/data?${query}`, () => showStatus("locked"));
  if (data) {
    [state, answeredAt] = [data, clock()];
    show(asked);
  } else {
    showAbsence(error);
  }
  setTimeout(pollNow, POLL_MS);
  await changed;
}
