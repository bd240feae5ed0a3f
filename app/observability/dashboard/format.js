// These functions put figures and names into words and colours.

const BASE = "";
const BASE_COLOUR = "#8b94a8";
const PALETTE = [
  "#4c8dff", "#2fc6a4", "#f5a54a", "#ee6c9b", "#9d7bf5", "#a9cf4f",
  "#45c4e8", "#ef6a55", "#e6cf4d", "#cf72e0", "#3f9e6b", "#b58863",
];
const colours = new Map([[BASE, BASE_COLOUR]]);

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const counted = (count, noun) => `${whole(count)} ${noun}${Math.round(count) === 1 ? "" : "s"}`;
const clock = () => performance.now() / 1000;

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

function ago(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 3 ? 1 : 0)} s ago`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// An adapter keeps its colour for as long as the page is open.
function colourOf(name) {
  if (!colours.has(name)) {
    const index = colours.size - 1;
    colours.set(name, PALETTE[index] ?? `hsl(${(index * 137.5) % 360} 60% ${48 + (index % 3) * 9}%)`);
  }
  return colours.get(name);
}

function swatch(colour) {
  const node = element("i");
  node.style.background = colour;
  return node;
}

function chip(name, detail) {
  const label = element("span.name", name === BASE ? "base model" : name);
  return keyed(`name ${name}`, element("li", swatch(colourOf(name)), label, element("small", detail)));
}
