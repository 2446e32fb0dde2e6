// The page's sections.

const { charts, runs, seeds, written } = JSON.parse(document.getElementById("data").textContent);
const ANY_METRIC = "Any metric";
const compares = runs.length > 1;
// The seeds of an experiment share a colour, and the curves show them as one.
const experiments = runs.flatMap((run, index) => {
  const group = seeds.find((numbers) => numbers.includes(index)) ?? [index];
  return group[0] === index ? [group.map((number) => runs[number])] : [];
});
experiments.forEach((own, index) => own.forEach((run) => (run.colour = COLOURS[index % COLOURS.length])));
const allMetrics = [...new Set(runs.flatMap((run) => Object.keys(run.series)))].sort();

const section = (id, ...children) => fill(document.getElementById(id), children);
const runName = (run) => [compares && swatch(run.colour), run.name];

function firstAndLast(run, title) {
  const series = finite(seriesOf(run, chosen(title, charts[title])));
  if (!series.length) return "–";
  return [series.length > 1 && span("muted", `${number(series[0][1])} → `), number(series.at(-1)[1])];
}

// The share of the rows' tokens that the actor's updates did not compute, since other rows had them too.
function tokensSaved(run) {
  const computedAt = new Map(seriesOf(run, "perf/tokens_computed"));
  const steps = finite(seriesOf(run, "perf/tokens_saved"));
  const [saved, all] = [0, 1].map((whole) => mean(steps.map(([step, n]) => n + whole * (computedAt.get(step) ?? 0))));
  return all > 0 ? [span("muted", `${number(saved * steps.length)} · `), `${Math.round((100 * saved) / all)}%`] : "–";
}

function summary(run) {
  const steps = finite(seriesOf(run, "timing_s/step"));
  const headlines = ["Reward", "Loss", "Validation"].filter((title) => title in charts);
  const figures = {
    Step: run.last_step.toLocaleString("en"),
    ...Object.fromEntries(headlines.map((title) => [title, firstAndLast(run, title)])),
    "Tokens saved": tokensSaved(run),
    "Mean step": steps.length ? duration(mean(steps.map(([, seconds]) => seconds))) : "–",
    Time: duration(spent(phaseTimes(run), ...Object.keys(PHASES))),
  };
  const name = div("name", el("h1", {}, runName(run)), div("muted", run.config["actor_rollout_ref.model.path"]));
  const tiles = Object.entries(figures).map(([label, value]) => div("tile", div("muted", label), el("b", {}, value)));
  return div("run", name, tiles);
}

function configTable(keys) {
  const row = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  const rows = keys.map((key) => row("td", [key, ...runs.map((run) => run.config[key] ?? "–")]));
  return el("table", {}, compares && row("th", ["Key", ...runs.map(runName)]), rows);
}

function showConfig() {
  const known = runs.map((run) => run.config).filter((config) => Object.keys(config).length);
  const keys = [...new Set(known.flatMap(Object.keys))];
  const differing = keys.filter((key) => known.some((config) => config[key] !== known[0][key]));
  const none = known.length > 1 ? "None" : "Unknown, for lack of a config.yaml";
  const table = differing.length ? configTable(differing) : div("muted", none);
  section("differences", compares && div("card", el("h3", {}, "Keys that differ"), table));
  const all = el("details", { class: "card" }, el("summary", {}, "Configuration"), configTable(keys));
  section("config", keys.length > 0 && all, div("muted", `Written by hpo on ${written}`));
}

function showSigns() {
  const items = runs.flatMap((run) => run.signs.map((sign) => div("sign", compares && [runName(run), ": "], sign)));
  section("signs", items.length > 0 && div("card", el("h3", {}, "Warning signs"), items));
}

let drawnMetrics; // Long curves are slow to draw, so moving among the samples leaves them alone.

function showChoices() {
  const focused = document.activeElement.id;
  const menus = Object.entries({ ...charts, [ANY_METRIC]: allMetrics });
  const metrics = menus.map(([title, names]) => chosen(title, names)).join();
  if (metrics !== drawnMetrics) {
    section("summary", runs.map(summary));
    section("curves", Object.entries(charts).map(([title, names]) => chart(title, names, experiments)));
    section("any", allMetrics.length > 0 && chart(ANY_METRIC, allMetrics, experiments, 1200));
    drawnMetrics = metrics;
  }
  section("samples", sampleBrowser(runs));
  document.getElementById(focused)?.focus({ preventScroll: true });
}

document.title = `${runs.map((run) => run.name).join(" vs ")} · hpo`;
section("time", runs.map((run) => timeChart(run, compares ? ["Time of ", run.name] : "Time")));
showSigns();
showConfig();
showChoices();
addEventListener("hashchange", showChoices);
