// The browser for the groups in samples.jsonl.

function partText(part) {
  return [part.text, part.cut && span("cut", `${count(part.cut, "token")} left out`), part.tail];
}

function partView(part, hasTurns) {
  if (part.kind === "context") return div("context", span("tag", "new context"), partText(part));
  const reward = part.reward == null ? "" : `, reward ${number(part.reward)}`;
  const end = part.turn && (hasTurns || reward) ? span("tag", `turn ${part.turn}${reward}`) : null;
  return [span(part.trained ? `${part.kind} trained` : part.kind, partText(part)), end];
}

// Coloured by how the score stands within its group, which is what the update goes by.
function standing(episode, group) {
  if (episode.error) return "failed";
  return episode.score > group.mean ? "above" : episode.score < group.mean ? "below" : "level";
}

// Without an error, a missing score means that the run has no rewards.
const scoreText = (score, episodes) =>
  score !== null ? number(score) : episodes.some((episode) => episode.error) ? "failed" : "–";

const scoreView = (episode, group) => span(`score ${standing(episode, group)}`, scoreText(episode.score, [episode]));

function episodeView(episode, group) {
  const facts = [
    episode.baseline && "greedy baseline",
    count(episode.tokens, "token"),
    episode.turns > 1 && count(episode.turns, "turn"),
    episode.limit && `${episode.limit} limit`,
    ...Object.entries(episode.extras).map(([name, value]) => `${name}: ${value}`),
  ];
  return el(
    "article",
    {},
    scoreView(episode, group),
    div("text", episode.parts.map((part) => partView(part, episode.turns > 1))),
    div("facts muted", facts.filter(Boolean).map((fact) => el("bdi", {}, fact))),
    episode.error && div("text error", episode.error),
  );
}

function thumbnailView(image, index) {
  const about = `${image.size.join(" x ")} pixels, ${count(image.tokens, "token")}`;
  const picture = el("img", { src: `data:image/jpeg;base64,${image.jpeg}`, alt: about, title: about });
  return el("figure", {}, picture, el("figcaption", { class: "muted" }, `image ${index + 1}`));
}

function groupView(group) {
  const more = group.more_images > 0 && span("muted", `and ${group.more_images} more`);
  const shown = group.episodes.length < group.size ? `${group.episodes.length} of ` : "";
  const about = span("muted", `${group.place} · ${shown}${count(group.size, "episode")}`);
  const label = group.label !== null && span("muted", "ground truth ", el("b", {}, group.label));
  return div(
    "group",
    div("spread", about, label),
    div("text prompt", partText(group.prompt)),
    group.images && div("thumbnails", group.images.map(thumbnailView), more),
    group.episodes.map((episode) => episodeView(episode, group)),
  );
}

function groupButton(group, index, isCurrent) {
  const dots = group.episodes.map((episode) => el("i", { class: `dot ${standing(episode, group)}` }));
  const score = span("muted", scoreText(group.mean, group.episodes));
  return button("group", index, { "aria-pressed": `${isCurrent}` }, div("spread", el("b", {}, group.uid), score), dots);
}

function sampleBrowser(allRuns) {
  const runs = allRuns.filter((run) => run.samples.length);
  const heading = el("h3", {}, "Samples");
  if (!runs.length) return div("card", heading, div("empty", "No samples were kept"));
  const names = runs.map((run) => run.name);
  const run = runs.find((each) => each.name === chosen("run", names));
  const splits = [...new Set(run.samples.map((record) => record.split))];
  const split = chosen("split", splits);
  const records = run.samples.filter((record) => record.split === split);
  const steps = records.map((record) => record.step);
  const at = steps.indexOf(chosen("step", steps, steps.at(-1)));
  const groups = records[at].groups;
  const current = chosen("group", [...groups.keys()]);
  const move = (id, to, arrow) => button("step", to, { id, "aria-label": id, disabled: to === undefined }, arrow);
  const controls = div(
    "controls",
    heading,
    allRuns.length > 1 && menu("run", names, run.name),
    splits.map((each) => button("split", each, { "aria-pressed": `${each === split}` }, each)),
    move("earlier", steps[at - 1], "‹"),
    menu("step", steps, steps[at], (step) => `step ${step}`),
    move("later", steps[at + 1], "›"),
  );
  const marks = { trained: "trained", sampled: "sampled, not trained", observed: "given" };
  const key = div("legend", Object.entries(marks).map(([kind, meaning]) => span(kind, meaning)));
  const list = el("nav", {}, groups.map((group, index) => groupButton(group, index, index === current)));
  return div("card", div("spread", controls, key), div("browser", list, groupView(groups[current])));
}
