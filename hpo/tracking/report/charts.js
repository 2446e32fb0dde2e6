// The curves, and the bars of each step's time. A series is a list of [step, value], with null if not finite.

const MARGIN = { left: 50, right: 12, top: 8, bottom: 22 };
const MOST_BARS = 120;
const SMOOTH_ABOVE = 200; // Points.
const STEP_PHASES = {
  gen: ["generation", COLOURS[0]],
  data: ["reading the data", COLOURS[0]],
  reward: ["reward", COLOURS[5]],
  old_log_prob: ["old log-probs", COLOURS[6]],
  ref: ["reference", COLOURS[4]],
  teacher: ["teacher", "#4f8c8a"],
  values: ["values", COLOURS[8]],
  adv: ["advantages", "#8c6d4f"],
  update_critic: ["critic update", COLOURS[3]],
  update_actor: ["actor update", COLOURS[2]],
  update_weights: ["weight sync", COLOURS[7]],
};
const PHASES = {
  ...STEP_PHASES,
  other: ["other", "#9aa3b2"],
  testing: ["validation", COLOURS[1]],
  save_checkpoint: ["saving", "#566074"],
};

const seriesOf = (run, name) => run.series[name] ?? [];
const finite = (series) => series.filter(([, value]) => value !== null);

// Round values between low and high, about `wanted` of them.
function ticks(low, high, wanted, least = 1e-300) {
  const rough = Math.max(high / wanted - low / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power * 1.3 >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

// Axes around whatever `draw(x, y)` returns, given the functions from a step and a value to their places.
function plot(width, height, [first, last], [low, high], draw) {
  if (low === high) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  if (first === last) [first, last] = [first - 1, last + 1];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const share = (value, from, to) => (value / 2 - from / 2) / (to / 2 - from / 2); // Halved, so as not to overflow.
  const x = (step) => +(MARGIN.left + share(step, first, last) * (right - MARGIN.left)).toFixed(1);
  const y = (value) => +(bottom - share(value, low, high) * (bottom - MARGIN.top)).toFixed(1);
  const rules = ticks(low, high, 4).map((value) => [
    el("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
    el("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, number(value, 5)),
  ]);
  const steps = ticks(first, last, width / 80, 1).filter((step) => step >= 0);
  const labels = steps.map((step) => el("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, step));
  return el("svg", { viewBox: `0 0 ${width} ${height}` }, el("g", { class: "axes" }, rules, labels), draw(x, y));
}

function smoothed(series) {
  const reach = Math.ceil(series.length / 100);
  const around = (index) => finite(series.slice(Math.max(index - reach, 0), index + reach + 1));
  return series.map(([step, value], index) => [step, value === null ? null : mean(around(index).map(([, v]) => v))]);
}

function curve(series, color, x, y) {
  const hasValue = (index) => series[index]?.[1] != null;
  const line = (points, kind) => {
    const moves = points.map(([step, v], i) => (v === null ? "" : `${hasValue(i - 1) ? "L" : "M"}${x(step)},${y(v)}`));
    return el("path", { class: kind, d: moves.join("") });
  };
  const isLong = series.length > SMOOTH_ABOVE;
  const lines = isLong ? [line(series, "raw"), line(smoothed(series), "line")] : line(series, "line");
  const dotted = finite(series.filter((_, i) => series.length <= 40 || !(hasValue(i - 1) || hasValue(i + 1))));
  const dots = dotted.map(([step, value]) => el("circle", { cx: x(step), cy: y(value), r: 2.5 }));
  const gaps = series.filter(([, value]) => value === null).map(([step]) => `M${x(step)},${MARGIN.top}v8`);
  return el("g", { style: { color } }, lines, dots, gaps.length > 0 && el("path", { class: "gaps", d: gaps.join("") }));
}

// For each step: [step, the mean, least and greatest of the seeds' values, and how many seeds have one].
function overSeeds(runs, name) {
  if (runs.length === 1) return seriesOf(runs[0], name);
  const steps = new Map();
  for (const [step, value] of runs.flatMap((run) => seriesOf(run, name))) {
    steps.set(step, [...(steps.get(step) ?? []), ...(value === null ? [] : [value])]);
  }
  const summarise = (all) => (all.length ? [sum(all.map((v) => v / all.length)), ...extent(all), all.length] : [null]);
  return [...steps].sort(([a], [b]) => a - b).map(([step, values]) => [step, ...summarise(values)]);
}

function band(series, color, x, y) {
  const points = series.filter((point) => point[4]);
  const lower = points.map(([step, , low]) => `${x(step)},${y(low)}`);
  const upper = points.map(([step, , , high]) => `${x(step)},${y(high)}`).reverse();
  return points.length > 0 && el("path", { class: "band", style: { color }, d: `M${[...lower, ...upper].join("L")}Z` });
}

// Each line's value at its step that is nearest by `distance`.
function readings(lines, distance) {
  return lines.map(({ series, colour }) => {
    if (!series.length) return null;
    const [step, value, low, high, seeds] = series.reduce((a, b) => (distance(a[0]) <= distance(b[0]) ? a : b));
    const range = seeds > 0 && ` (${number(low)} to ${number(high)}, ${count(seeds, "seed")})`;
    return span("reading", swatch(colour), el("b", {}, number(value, 4)), range, ` at step ${step}`);
  });
}

// An experiment is a list of runs that differ only in their seeds.
function chart(title, names, experiments, width = 380) {
  const card = (...children) => el("figure", { class: "card" }, children);
  const heading = el("h3", {}, title);
  if (!names.length) return card(el("figcaption", {}, heading), div("empty", "Not logged"));
  const name = chosen(title, names);
  const points = experiments.flat().flatMap((run) => seriesOf(run, name));
  const values = finite(points).map(([, value]) => value);
  const lines = experiments.map((runs) => ({ series: overSeeds(runs, name), colour: runs[0].colour }));
  const latest = () => readings(lines, (step) => -step);
  const legend = div("legend", latest());
  let place;
  const svg = plot(width, 140, extent(points.map(([step]) => step)), extent(values.length ? values : [0]), (x, y) => {
    place = x;
    return lines.map(({ series, colour }) => [band(series, colour, x, y), curve(series, colour, x, y)]);
  });
  svg.onpointermove = (event) => {
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    fill(legend, readings(lines, (step) => Math.abs(place(step) - pointer.x)));
  };
  svg.onpointerleave = () => fill(legend, latest());
  const gaps = points.length - values.length;
  const caption = el("figcaption", {}, heading, names.length > 1 ? menu(title, names, name) : span("muted", name));
  return card(caption, svg, div("legend", legend, gaps > 0 && span("bad", `${count(gaps, "value")} not finite`)));
}

// For each step, in order: [step, its seconds by phase].
function phaseTimes(run) {
  const steps = new Map();
  for (const phase of ["step", ...Object.keys(PHASES)]) {
    for (const [step, seconds] of finite(seriesOf(run, `timing_s/${phase}`))) {
      steps.set(step, { ...steps.get(step), [phase]: Math.max(seconds, 0) });
    }
  }
  for (const times of steps.values()) {
    times.other = Math.max((times.step ?? 0) - sum(Object.keys(STEP_PHASES).map((phase) => times[phase] ?? 0)), 0);
  }
  return [...steps].sort(([a], [b]) => a - b);
}

const spent = (steps, ...phases) => sum(steps.flatMap(([, times]) => phases.map((phase) => times[phase] ?? 0)));

function timeChart(run, title) {
  const [steps, phases] = [phaseTimes(run), Object.keys(PHASES)];
  const total = spent(steps, ...phases);
  if (!total) return div("card", div("empty", "No step was timed"));
  const length = Math.min(steps.length, MOST_BARS);
  const edge = (index) => Math.round((index * steps.length) / length);
  const bars = Array.from({ length }, (_, index) => steps.slice(edge(index), edge(index + 1)));
  const highest = Math.max(...bars.map((bar) => spent(bar, ...phases) / bar.length));
  const stack = (bar, x, y) => {
    const [first, last] = [bar[0][0], bar.at(-1)[0]];
    const [middle, width] = [x((first + last) / 2), Math.min((x(last + 0.5) - x(first - 0.5)) * 0.8, 56)];
    let top = 0;
    return phases.filter((phase) => spent(bar, phase)).map((phase) => {
      const [[label, colour], seconds, base] = [PHASES[phase], spent(bar, phase) / bar.length, y(top)];
      top += seconds;
      const hint = `${first === last ? `Step ${first}` : `Steps ${first} to ${last}`}: ${label}, ${duration(seconds)}`;
      const box = { x: middle - width / 2, width, y: y(top), height: base - y(top) };
      return el("rect", { ...box, fill: colour }, el("title", {}, hint));
    });
  };
  const range = [steps[0][0] - 0.5, steps.at(-1)[0] + 0.5];
  const svg = plot(1200, 120, range, [0, highest], (x, y) => bars.map((bar) => stack(bar, x, y)));
  const shares = phases.filter((phase) => spent(steps, phase)).map((phase) => {
    const share = el("b", {}, `${((100 * spent(steps, phase)) / total).toFixed(1)}%`);
    return span("reading", swatch(PHASES[phase][1]), `${PHASES[phase][0]} `, share);
  });
  const unit = length < steps.length ? "seconds a step, as means of neighbouring steps" : "seconds a step";
  const caption = el("figcaption", {}, el("h3", {}, title), span("muted", unit));
  return el("figure", { class: "card" }, caption, svg, div("legend", shares));
}
