// Building elements, formatting numbers, and the reader's choices, which live in the URL's fragment.
"use strict";

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);
const UNSEEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}]/gu;
const COLOURS = ["#3b6fe0", "#e8833a", "#1fa187", "#c4479b", "#8a63d2", "#c9a400", "#35a9cf", "#d64550", "#7a9a2e"];

// Strings only ever become text nodes, so nothing that a model wrote is markup. Control characters show as escapes.
function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  node.replaceChildren(...present.map((child) => (child instanceof Node ? child : `${child}`.replace(UNSEEN, escape))));
  return node;
}

const span = (kind, ...children) => el("span", { class: kind }, children);
const div = (kind, ...children) => el("div", { class: kind }, children);
const swatch = (background) => el("i", { class: "swatch", style: { background } });
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return Number(value.toPrecision(digits)).toExponential();
  return Number(size >= 10 ** digits ? Math.round(value) : value.toPrecision(digits)).toString();
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

// The option that the fragment names, or else the default.
function chosen(key, options, fallback = options[0]) {
  const named = new URLSearchParams(location.hash.slice(1)).get(key);
  return options.find((option) => `${option}` === named) ?? fallback;
}

function choose(key, value) {
  const choices = new URLSearchParams(location.hash.slice(1));
  choices.set(key, value);
  location.hash = choices;
}

function menu(key, options, current, label = (option) => option) {
  const items = options.map((option) => el("option", { value: option, selected: option === current }, label(option)));
  return el("select", { id: `choose-${key}`, "aria-label": key, onchange: (e) => choose(key, e.target.value) }, items);
}

function button(key, value, attributes, ...children) {
  return el("button", { id: `${key}-${value}`, onclick: () => choose(key, value), ...attributes }, children);
}
