// The page from top to bottom: curves, comparison, hints and rollouts.

function section(title, ...content) {
  return make("section", make("h2", title), content);
}

function table(label, { cells: [heading, ...rows], colours }) {
  const cell = (name, scope, ...content) => set(make(name, ...content), { scope });
  const row = ([name, ...cells], at) =>
    make(
      "tr",
      cell("th", "row", colours[at] != null && swatch(colours[at]), name),
      cells.map((text) => make("td", text)),
    );
  const head = make(
    "thead",
    make(
      "tr",
      heading.map((text) => cell("th", "col", text)),
    ),
  );
  const frame = make("div.scroll", make("table", head, make("tbody", rows.map(row))));
  return set(frame, { tabindex: 0, role: "region", "aria-label": label });
}

function legendBar(settings, legend) {
  const entry = ({ name, note }, position) => {
    const box = set(make("input"), { type: "checkbox", checked: "" });
    box.addEventListener("change", () => {
      legend.hidden[box.checked ? "delete" : "add"](position);
      legend.events.dispatchEvent(new Event("change"));
    });
    const dashes = settings.length > 10 && swatch(position);
    return make(
      `label.card.${looks(position)}`,
      box,
      dashes,
      make("span", name),
      note && make("span.dim", note),
    );
  };
  return set(make("div.legend", settings.map(entry)), {
    role: "group",
    "aria-label": "Curves to show",
  });
}

function curves({ settings, step, charts, chart_groups: groups, caption, last_values: values }) {
  const legend = {
    names: settings.map(({ name }) => name),
    step,
    hidden: new Set(),
    events: new EventTarget(),
  };
  const grid = (name, own) =>
    make(
      name,
      own.map((chart) => chartCard(chart, legend)),
    );
  const more = () =>
    groups.map(({ title, charts: own }) => make("div", make("h3", title), grid("div.charts", own)));
  const titles = groups.map(({ title }) => title.toLowerCase()).join(", ");
  const folds = [
    groups.length > 0 &&
      fold("details", [make("b", "More curves"), make("span.dim", titles)], () =>
        make("div.more", more()),
      ),
    values &&
      fold("details", make("b", "Last values"), () => table("Last values", values), !charts.length),
  ];
  return section(
    charts.length ? "Curves" : "Values",
    charts.length > 0 && settings.length > 1 && legendBar(settings, legend),
    grid("div.charts.leading", charts),
    caption && make("p.caption", caption),
    folds.some(Boolean) && make("div.card.folds", folds),
  );
}

function comparison({ table: main, headline, verdicts, trials, events }) {
  const list = (sentences) =>
    make(
      "ul.lines",
      sentences.map((sentence) => make("li", sentence)),
    );
  const folds = [
    trials && fold("details", make("b", "Each run"), () => table("Each run", trials)),
    events.length > 0 &&
      fold("details", make("b", "What the scheduler did"), () => list(events), events.length <= 8),
  ];
  return section(
    "Comparison",
    make(
      "div.card",
      (headline || verdicts.length > 0) &&
        make("div.verdicts", headline && make("h3", headline), list(verdicts)),
      table("Comparison", main),
    ),
    trials && make("p.caption", "The table has means over seeds, with 95% intervals."),
    folds.some(Boolean) && make("div.card.folds", folds),
  );
}

function hintBox({ title, is_warning: isWarning, who, evidence, advice, places }) {
  const kind = isWarning ? "warning" : "note";
  return make(
    `article.card.hint.${kind}`,
    make("div.facts", make("span.pill", kind), make("h3", title), who && make("span", who)),
    make("p", `${evidence} ${advice}`),
    make(
      "ul.facts",
      places.map((place) => make("li", place)),
    ),
  );
}

function showReport(report, rollouts) {
  document.title = `${report.title} - ${document.title}`;
  fill(byId("title"), report.title);
  fill(
    byId("subtitle"),
    report.facts.map((fact) => make("span", fact)),
  );
  const tile = ([label, value]) => make("div.card", make("dt", label), make("dd", value));
  const parts = report.comparisons.map((each) => [
    report.comparisons.length > 1 && make("h2.kind", each.title),
    each.tiles && make("dl.tiles", each.tiles.map(tile)),
    curves(each),
    each.table && comparison(each),
  ]);
  const hints = report.hints.length
    ? report.hints.map(hintBox)
    : make("p.dim", "No known sign of trouble was found.");
  const omitted = report.omitted && make("p.caption", report.omitted);
  fill(byId("comparisons"), omitted, parts, section("Hints", hints));
  if (rollouts) showRollouts(rollouts);
  byId("rollouts").hidden = !rollouts;

  const links = new Map();
  for (const part of document.querySelectorAll("section:not([hidden])")) {
    const title = part.firstElementChild.textContent;
    if (links.has(title)) continue;
    part.id = title.toLowerCase();
    links.set(title, set(make("a", title), { href: `#${part.id}` }));
  }
  fill(byId("sections"), [...links.values()]);
  const warnings = report.hints.filter((hint) => hint.is_warning).length;
  if (warnings) {
    byId("subtitle").append(
      set(make("a.pill.warning", counted(warnings, "warning")), { href: "#hints" }),
    );
  }
  const dark = byId("dark");
  dark.checked = matchMedia("(prefers-color-scheme: dark)").matches;
  dark.addEventListener("change", () => {
    document.documentElement.className = dark.checked ? "dark" : "light";
  });
}

showReport(dataOf("report-data"), dataOf("rollout-data"));
