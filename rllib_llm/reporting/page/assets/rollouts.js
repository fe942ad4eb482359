// The rollout browser: filters, and the groups that pass them.

const GROUPS_PER_PAGE = 15;
const MAX_SCORE_CELLS = 16;
const MAX_MARKS = 200;

function showRollouts(data) {
  const groups = data.files.flatMap((file) => file.groups.map((group) => ({ ...group, file })));
  const episodes = groups.flatMap((group) => group.episodes);
  const runNames = new Map(data.runs);
  const scores = episodes.map((episode) => episode.score).filter((score) => score != null);
  const range = [
    scores.reduce((a, b) => Math.min(a, b), 0),
    scores.reduce((a, b) => Math.max(a, b), 0),
  ];
  const form = byId("filters");
  const distinct = (items) => [...new Set(items)].sort((a, b) => (a < b ? -1 : 1));
  const offer = (name, values, label = String) => {
    for (const value of values) form.elements[name].add(new Option(label(value), value));
  };
  offer("run", runNames.keys(), (run) => runNames.get(run));
  offer("split", distinct(data.files.map((file) => file.split)));
  offer("iteration", distinct(data.files.map((file) => file.iteration)));
  // Positions stand for these, because a name may be empty or anything else.
  const sources = distinct(groups.map((group) => group.source));
  const endings = distinct(episodes.map((episode) => episode.finish));
  offer("source", sources.keys(), (position) => sources[position]);
  offer("finish", endings.keys(), (position) => endings[position]);
  form.elements.run.parentElement.hidden = runNames.size < 2;
  fill(byId("coverage"), [data.coverage, ...data.problems].join(" "));

  let matches, shown, pattern;
  const showMore = () => {
    const cards = matches.slice(shown, shown + GROUPS_PER_PAGE).map((match, place) => {
      const run = runNames.size > 1 && runNames.get(match.group.file.run);
      return groupCard(match, run, range, pattern, shown + place === 0);
    });
    byId("groups").append(...cards);
    shown += cards.length;
    byId("more").hidden = shown === matches.length;
    return cards;
  };
  const update = () => {
    const wanted = Object.fromEntries(new FormData(form));
    const literal = wanted.text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    pattern = literal ? new RegExp(literal, "giu") : null;
    const chosen = { source: sources[wanted.source], finish: endings[wanted.finish], pattern };
    matches = matching(groups, { ...wanted, ...chosen }).sort(ORDERS[wanted.order]);
    const count = matches.reduce((sum, match) => sum + match.episodes.length, 0);
    const share = `${whole(count)} of ${counted(episodes.length, "episode")} on this page`;
    fill(byId("count"), `${share}, in ${counted(matches.length, "group")}`);
    fill(
      byId("groups"),
      !count && make("p.empty", "No episode on this page passes these filters."),
    );
    shown = 0;
    showMore();
  };
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("clear").addEventListener("click", () => {
    form.reset();
    update();
  });
  byId("more").addEventListener("click", () => showMore()[0].firstChild.focus());
  update();
}

function matching(groups, wanted) {
  const has = (text) => text != null && text.search(wanted.pattern) >= 0;
  const looksIn = (part) => ["", part].includes(wanted.within);
  const isInFile = (file) =>
    ["run", "split", "iteration"].every((key) => ["", String(file[key])].includes(wanted[key]));
  const passes = ({ score, finish }) =>
    (wanted.finish == null || finish === wanted.finish) &&
    (!wanted.low || (score != null && score >= Number(wanted.low))) &&
    (!wanted.high || (score != null && score <= Number(wanted.high)));
  const says = (episode) =>
    (looksIn("replies") && episode.turns.some((turn) => has(turn.text))) ||
    (looksIn("prompts") && has(episode.prompt)) ||
    (looksIn("errors") && has(episode.error));
  return groups.flatMap((group) => {
    if (!isInFile(group.file) || (wanted.source != null && group.source !== wanted.source))
      return [];
    const isFound =
      !wanted.pattern ||
      (looksIn("prompts") && has(group.prompt)) ||
      (looksIn("references") && has(group.reference));
    const episodes = group.episodes.filter((e) => passes(e) && (isFound || says(e)));
    return episodes.length ? [{ group, episodes }] : [];
  });
}

// A group's episodes come best first, and those without a score last.
const bestOf = (match) => match.episodes[0].score ?? -Number.MAX_VALUE;
const worstOf = (match) => match.episodes.at(-1).score ?? -Number.MAX_VALUE;
const byPlace = ({ group: a }, { group: b }) =>
  a.file.run - b.file.run || b.file.split.localeCompare(a.file.split);
const latestFirst = (a, b) => b.group.file.iteration - a.group.file.iteration || byPlace(a, b);
const ORDERS = {
  latest: latestFirst,
  earliest: (a, b) => a.group.file.iteration - b.group.file.iteration || byPlace(a, b),
  highest: (a, b) => bestOf(b) - bestOf(a) || latestFirst(a, b),
  lowest: (a, b) => worstOf(a) - worstOf(b) || latestFirst(a, b),
};

function groupCard({ group, episodes }, run, range, pattern, isOpen) {
  const { split, iteration } = group.file;
  const all = group.episodes;
  const isTied = all.length > 1 && all[0].score != null && all[0].score === all.at(-1).score;
  const facts = [
    `${split} iteration ${iteration}`,
    run,
    `${group.source}, row ${group.row ?? "?"}`,
  ];
  const scores = [...new Set([all.findLast((e) => e.score != null)?.score, all[0].score])];
  const summary = [
    make(
      "span.about",
      make("span.question", marked(group.question, pattern)),
      make(
        "span.facts",
        facts.map((fact) => fact && make("span", fact)),
      ),
    ),
    make(
      "span.outcome",
      scoreStrip(all, range),
      make(
        "span.dim",
        "score ",
        scores.map((score) => number(score)).join(" to "),
        isTied && ", tied",
      ),
    ),
  ];
  const text = (content, kind = "") => make(`div.text${kind}`, pictured(content, group, pattern));
  const part = (label, content, kind) => make("div.part", make("h4", label), text(content, kind));
  const share = episodes.length < all.length ? `${episodes.length} of ` : "";
  const body = () =>
    make(
      "div.body",
      make(
        "div.given",
        part("Prompt", group.prompt, ".prompt"),
        group.reference && part("Reference", group.reference, ".reference"),
      ),
      make(
        "div.episodes",
        make("h4", `${share}${counted(all.length, "episode")} of group ${group.id}`),
        episodes.map((episode) => episodeCard(episode, text, part)),
      ),
    );
  return fold("details.group", summary, body, isOpen);
}

function scoreStrip(episodes, [low, high]) {
  const count = Math.min(episodes.length, MAX_SCORE_CELLS);
  const cells = Array.from({ length: count }, (_, place) => {
    const { score } = episodes[Math.round((place * (episodes.length - 1)) / (count - 1 || 1))];
    const cell = make(score == null ? "i.failed" : "i");
    cell.style.setProperty("--share", `${(100 * ((score ?? low) - low)) / (high - low || 1)}%`);
    return cell;
  });
  return make("span.strip", cells);
}

function episodeCard(episode, text, part) {
  const { score, advantage, finish } = episode;
  const sign = advantage > 0 ? "better" : advantage < 0 ? "worse" : "even";
  const turn = ({ heading, role, text: content }) => [
    heading && make("p.context", heading),
    role ? part(role, content, role === "assistant" ? "" : ".prompt") : text(content),
  ];
  return make(
    `article.episode.${sign}`,
    make(
      "div.facts",
      make("b", score == null ? "no score" : `score ${number(score)}`),
      advantage != null &&
        make("span.advantage", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
      episode.parts.map((each) => make("span", each)),
      finish !== "stop" && make("span.pill.warning", `finish: ${finish}`),
    ),
    episode.prompt && part("Its own prompt", episode.prompt, ".prompt"),
    episode.turns.map(turn),
    episode.error && part("Error", episode.error, ".error"),
  );
}

function pictured(text, { pictures }, pattern) {
  return text.split(/(<image:[0-9a-f]{16}>)/).map((piece, place) => {
    const name = piece.slice("<image:".length, -1);
    if (place % 2 === 0 || !pictures[name]) return marked(piece, pattern);
    const source = `data:image/jpeg;base64,${pictures[name]}`;
    return set(make("img"), { src: source, alt: `picture ${name}` });
  });
}

function marked(text, pattern) {
  const pieces = [];
  let end = 0;
  for (const found of pattern ? text.matchAll(pattern) : []) {
    pieces.push(text.slice(end, found.index), make("mark", found[0]));
    end = found.index + found[0].length;
    if (pieces.length >= 2 * MAX_MARKS) break;
  }
  return [...pieces, text.slice(end)];
}
