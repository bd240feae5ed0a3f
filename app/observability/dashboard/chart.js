// This script runs the chart of forward passes: its legend, its pausing, and the details of a pass.

const STEPS_KEPT = 4096;
const LEGEND_NAMES = 12;
const TIP_NAMES = 8;

class Chart {
  constructor() {
    this.timeline = new Timeline($("timeline"));
    this.steps = [];
    this.stepCount = 0;
    this.limitNames = {};
    this.paused = false;
    // These passes stay on show while the chart is paused or a pass is picked.
    this.frozen = null;
    this.listen();
  }

  update(state) {
    const now = clock();
    // A count that does not continue ours means a restart, or passes missed while the tab slept.
    if (state.step_count - state.steps.length !== this.stepCount) this.steps = [];
    const fresh = state.steps.map(([age, step]) => ({ ...step, at: now - age }));
    this.steps = [...this.steps, ...fresh].slice(-STEPS_KEPT);
    this.stepCount = state.step_count;
    this.limitNames = state.limit_names;
    this.show();
  }

  show() {
    const { timeline } = this;
    this.frozen = this.paused || timeline.picked ? (this.frozen ?? this.steps) : null;
    const steps = this.frozen ?? this.steps;
    $("empty").hidden = steps.length > 0;
    $("plot").hidden = !steps.length;
    $("paused").hidden = !this.frozen;
    fill($("paused"), this.paused ? "Paused" : "Paused while you read a pass");
    timeline.show(steps, Number($("span").value));
    this.showLegend();
    this.showTip();
  }

  // Show the details of the pass at this index, or of none. The picture holds still meanwhile.
  pick(index) {
    const { steps } = this.timeline;
    const step = index === null ? null : steps[Math.max(0, Math.min(steps.length - 1, index))];
    if (step === this.timeline.picked) return;
    this.timeline.picked = step;
    this.show();
  }

  showLegend() {
    const { steps } = this.timeline;
    const cells = new Map();
    for (const [name, count] of steps.filter((step) => step.adapters).flatMap(bandsOf)) {
      cells.set(name, (cells.get(name) ?? 0) + count);
    }
    const busiest = [...cells].sort((a, b) => b[1] - a[1]).slice(0, LEGEND_NAMES);
    const chips = busiest.map(([name]) => name).sort().map((name) => chip(name));
    const remark = (text) => chips.push(element("li", element("small", text)));
    if (cells.size > LEGEND_NAMES) remark(`${whole(cells.size - LEGEND_NAMES)} more`);
    if (steps.length && !cells.size) remark("This engine does not report adapters by pass.");
    fill($("legend"), ...chips);
  }

  showTip() {
    const { timeline } = this;
    const step = timeline.picked;
    $("tip").hidden = !step;
    if (!step) return;
    const lines = [`${counted(step.sequences, "sequence")}, ${counted(step.tokens, "token")}`];
    lines.push(...step.blocked.map((limit) => `Held back by ${this.limitNames[limit]}`));
    if (step.preempted) lines.push(`${counted(step.preempted, "sequence")} preempted`);
    const bands = step.adapters ? bandsOf(step) : [];
    // The age changes at every poll, and a screen reader should not announce that.
    const age = element("p.note", ago(clock() - step.at));
    age.ariaLive = "off";
    fill(
      $("tip"),
      element("strong", `${counted(step.requests, "request")} in ${duration(step.seconds)}`),
      age,
      ...lines.map((line) => element("p.note", line)),
      element("ul", ...bands.slice(0, TIP_NAMES).map(([name, count]) => chip(name, whole(count)))),
      bands.length > TIP_NAMES && element("p.note", `${whole(bands.length - TIP_NAMES)} more`),
    );
    const x = timeline.xOf(timeline.steps.indexOf(step));
    const [room, width] = [$("plot").clientWidth, $("tip").offsetWidth];
    $("tip").style.left = `${Math.max(0, Math.min(room - width, x > room / 2 ? x - width - 12 : x + 24))}px`;
  }

  listen() {
    const { timeline } = this;
    const canvas = timeline.canvas;
    const newest = () => timeline.steps.length - 1;
    canvas.onpointermove = canvas.onpointerdown = (event) => this.pick(timeline.indexAt(event.offsetX));
    // A finger leaves as soon as it has tapped, so its pass stays until the next tap.
    canvas.onpointerleave = (event) => {
      if (event.pointerType !== "touch") this.pick(null);
    };
    // The browser cancels a touch that turns out to scroll the page.
    canvas.onpointercancel = canvas.onblur = () => this.pick(null);
    addEventListener("pointerdown", (event) => {
      if (event.target !== canvas) this.pick(null);
    });
    canvas.onfocus = () => {
      if (canvas.matches(":focus-visible") && !timeline.picked) this.pick(newest());
    };
    canvas.onkeydown = (event) => {
      const at = timeline.picked ? timeline.steps.indexOf(timeline.picked) : newest() + 1;
      const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: newest(), Escape: null }[event.key];
      if (index === undefined || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.pick(index);
    };
    $("pause").onclick = () => {
      this.paused = !this.paused;
      fill($("pause"), this.paused ? "Resume" : "Pause");
      $("pause").setAttribute("aria-pressed", this.paused);
      this.show();
    };
    $("span").onchange = () => this.show();
    addEventListener("resize", () => this.show());
  }
}
