// This script draws one column for each forward pass, with its duration in a strip below.

// Return [name, requests] pairs in a fixed order, so that an adapter forms a band across passes.
// An engine that cannot tell whose requests they are gets one grey band.
function bandsOf(step) {
  if (!step.adapters) return [[BASE, step.requests]];
  return Object.entries(step.adapters).sort(([a], [b]) => (a < b ? -1 : 1));
}

class Timeline {
  static LEFT = 54;
  static TOP = 18;
  static STRIP = 36;
  static IDLE_SECONDS = 0.5;

  constructor(canvas) {
    this.canvas = canvas;
    this.steps = [];
    this.slots = 1;
    this.picked = null;
  }

  show(steps, slots) {
    Object.assign(this, { steps: steps.slice(-slots), slots });
    this.draw();
  }

  get pitch() {
    return (this.canvas.clientWidth - Timeline.LEFT) / this.slots;
  }

  // The newest pass is at the right edge.
  xOf(index) {
    return Timeline.LEFT + (this.slots - this.steps.length + index) * this.pitch;
  }

  // The index is out of range where there is no column.
  indexAt(x) {
    return Math.floor((x - this.xOf(0)) / this.pitch);
  }

  draw() {
    const { canvas, steps, pitch } = this;
    const { LEFT, TOP, STRIP } = Timeline;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    if (!steps.length) return;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const ink = (name) => style.getPropertyValue(`--${name}`);
    const snap = (value) => Math.round(value * devicePixelRatio) / devicePixelRatio;
    const box = (colour, x, y, w, h) => {
      pen.fillStyle = colour;
      pen.fillRect(snap(x), snap(y), snap(x + w) - snap(x), snap(y + h) - snap(y));
    };
    const label = (text, x, y, align, colour = "muted") => {
      Object.assign(pen, { fillStyle: ink(colour), textAlign: align, textBaseline: "middle" });
      pen.fillText(text, x, y);
    };
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;

    const stripFloor = height - 20;
    const floor = stripFloor - STRIP - 14;
    const most = Math.max(4, ...steps.map((step) => step.requests));
    const tick = 2 ** Math.ceil(Math.log2(most / 5));
    const rows = Math.ceil(most / tick) * tick;
    const cell = (floor - TOP) / rows;
    for (let row = 0; row <= rows; row += tick) {
      box(ink("line"), LEFT, floor - row * cell, width - LEFT, 1);
      label(row, LEFT - 8, floor - row * cell, "right");
    }
    const slowest = Math.max(1e-4, ...steps.map((step) => step.seconds));
    box(ink("line"), LEFT, stripFloor, width - LEFT, 1);
    label(duration(slowest), LEFT - 8, stripFloor - STRIP + 5, "right");
    label("time", LEFT - 8, stripFloor - 4, "right");
    if (steps.some((step) => step.blocked.length)) label("held", LEFT - 8, 5, "right", "warn");

    const column = pitch - (pitch >= 8 ? 2 : pitch >= 3 ? 1 : 0);
    const seam = cell >= 10 ? 2 : cell >= 5 ? 1 : 0;
    const labelEvery = Math.ceil(170 / pitch);
    steps.forEach((step, index) => {
      const x = this.xOf(index);
      pen.globalAlpha = this.picked && step !== this.picked ? 0.45 : 1;
      let row = 0;
      for (const [name, count] of bandsOf(step)) {
        for (let left = count; left > 0; ) {
          const part = seam ? Math.min(1, left) : left;
          [row, left] = [row + part, left - part];
          box(colourOf(name), x, floor - row * cell + seam, column, Math.max(0, part * cell - seam));
        }
      }
      const bar = Math.max(1, (STRIP * step.seconds) / slowest);
      if (step.blocked.length) box(ink("warn"), x, 3, pitch, 4);
      pen.globalAlpha *= step.tokens > step.sequences ? 0.9 : 0.3;
      box(ink("text"), x, stripFloor - bar, column, bar);
      pen.globalAlpha = 1;
      if (index && step.at - step.seconds - steps[index - 1].at > Timeline.IDLE_SECONDS) {
        for (let y = TOP; y < stripFloor; y += 6) box(ink("text"), x - 1.5, y, 1, 3);
      }
      if ((steps.length - 1 - index) % labelEvery === 0 && x > 70) {
        label(ago(Math.max(0, clock() - step.at)), x + column, height - 7, "right");
      }
    });
  }
}
