// Line charts in SVG, drawn at the size that they have on the screen.

const MARGIN = { top: 10, right: 14, bottom: 24 };
const DIGIT_WIDTH = 7;
const MAX_DOTS = 12;
const MAX_READINGS = 10;

function shape(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElementNS(byId("logo").namespaceURI, tag);
  element.classList.add(...classes);
  return fill(set(element, attributes), children);
}

/** Round values that span the range in about `count` steps. */
function ticks(low, high, count, smallestStep = 0) {
  const rough = Math.max((high - low) / count, smallestStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * 1.2 >= rough);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, place) => (first + place) * step);
}

/** It ends on a round value, unless that would leave much of it empty. */
function verticalAxis(low, high, count) {
  const all = ticks(low, high, count);
  const slack = all.length > 3 ? (all[1] - all[0]) * 0.6 : Infinity;
  const floor = low - all[0] < slack ? all[0] : low - slack / 5;
  const ceiling = all.at(-1) - high < slack ? all.at(-1) : high + slack / 5;
  return { floor, ceiling, levels: all.filter((level) => floor <= level && level <= ceiling) };
}

/** A range that is too narrow to divide is widened to zero, so that no share passes 100%. */
function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  if (high - low > Math.max(1e-9 * Math.abs(high), 1e-300)) return [low, high];
  return Math.abs(high) > 1e-300 ? [Math.min(low, 0), Math.max(high, 0)] : [0, 1];
}

/** With as many digits as it takes to tell them apart. */
function tickLabels(values, unit) {
  const attempts = [3, 6, 12].map((digits) => values.map((value) => number(value, unit, digits)));
  return attempts.find((labels) => new Set(labels).size === labels.length) ?? attempts.at(-1);
}

/** `legend` has the settings' names, those that are hidden, and a "change" event. */
function chartCard(chart, legend) {
  const plot = set(make("div.plot"), {
    tabindex: 0,
    role: "group",
    "aria-label": `${chart.label} by ${legend.step}. The arrow keys read its values.`,
  });
  const draw = () => plot.clientWidth && drawChart(plot, chart, legend);
  new ResizeObserver(draw).observe(plot);
  legend.events.addEventListener("change", draw);
  const key = chart.key !== chart.label && make("span.dim", chart.key);
  return make("figure.card", make("figcaption", make("b", chart.label), key), plot);
}

function drawChart(plot, chart, legend) {
  const lines = chart.lines.filter((line) => !legend.hidden.has(line.setting));
  plot.onpointermove = plot.onkeydown = plot.onfocus = null;
  if (!lines.length) return fill(plot, make("p.empty", "No chosen run has this metric."));
  const [width, height] = [plot.clientWidth, plot.clientHeight];
  const steps = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const [first, last] = extent(steps);
  const values = lines.flatMap((line) => [line.y, line.low ?? [], line.high ?? []].flat());
  const { floor, ceiling, levels } = verticalAxis(...extent(values), height / 50);
  const labels = tickLabels(levels, chart.unit);
  const left = 12 + DIGIT_WIDTH * Math.max(...labels.map((label) => label.length));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const toX = (x) => left + ((x - first) / (last - first)) * (right - left);
  const toY = (y) => bottom - ((y - floor) / (ceiling - floor)) * (bottom - MARGIN.top);
  const points = (xs, ys) => xs.map((x, at) => `${toX(x).toFixed(1)},${toY(ys[at]).toFixed(1)}`);
  const dot = (line, at, r) =>
    shape(`circle.${looks(line.setting)}`, { cx: toX(line.x[at]), cy: toY(line.y[at]), r });
  const marks = ticks(first, last, width / 90, 1).filter((x) => x >= first && x <= last);
  const markLabels = tickLabels(marks);
  const cursor = shape("g", {});
  const drawing = shape(
    "svg",
    { width, height, "aria-hidden": true },
    levels.map((level, at) => [
      shape("line.rule", { x1: left, x2: right, y1: toY(level), y2: toY(level) }),
      shape("text", { x: left - 8, y: toY(level) + 4, "text-anchor": "end" }, labels[at]),
    ]),
    marks.map((x, at) =>
      shape("text", { x: toX(x), y: height - 6, "text-anchor": "middle" }, markLabels[at]),
    ),
    lines
      .filter((line) => line.low)
      .map(({ setting, x, low, high }) => {
        const outline = [...points(x, high), ...points(x, low).reverse()];
        return shape(`polygon.${looks(setting)}`, { points: outline.join(" ") });
      }),
    lines.map((line) => [
      shape(`polyline.${looks(line.setting)}${line.is_alone ? ".alone" : ""}`, {
        points: points(line.x, line.y).join(" "),
      }),
      (steps.length <= MAX_DOTS || line.x.length === 1) &&
        line.x.map((_, at) => dot(line, at, 2.5)),
    ]),
    cursor,
  );
  const tip = set(make("div.tip"), { role: "status" });
  fill(plot, drawing, tip);

  let position = steps.length - 1;
  const read = (wanted) => {
    position = Math.max(0, Math.min(steps.length - 1, wanted));
    const x = steps[position];
    const found = lines
      .filter((line) => line.x[0] <= x && x <= line.x.at(-1))
      .map((line) => [line, nearest(line.x, x)])
      .sort(([a, i], [b, j]) => b.y[j] - a.y[i]);
    const rule = shape("line.cursor", { x1: toX(x), x2: toX(x), y1: MARGIN.top, y2: bottom });
    fill(
      cursor,
      rule,
      found.map(([line, at]) => dot(line, at, 4)),
    );
    fill(
      tip,
      make("div.dim", `${legend.step} ${whole(x)}`),
      found.slice(0, MAX_READINGS).map(([line, at]) => reading(line, at, chart.unit, legend)),
      found.length > MAX_READINGS && make("div.dim", `and ${found.length - MAX_READINGS} more`),
    );
    tip.classList.toggle("right", toX(x) < width / 2);
  };
  plot.onpointermove = (event) => {
    const share = (event.clientX - plot.getBoundingClientRect().left - left) / (right - left);
    read(nearest(steps, first + share * (last - first)));
  };
  plot.onfocus = () => plot.matches(":focus-visible") && read(position);
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    read(position + move);
  };
  plot.onpointerleave = plot.onblur = () => [cursor, tip].forEach((element) => fill(element));
}

function nearest(values, wanted) {
  const distance = (at) => Math.abs(values[at] - wanted);
  return values.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0);
}

function reading(line, at, unit, legend) {
  const [value, low, high] = [line.y, line.low, line.high].map((each) => number(each?.[at], unit));
  return make(
    "div.reading",
    swatch(line.setting),
    make("b", value),
    low !== high && make("span.dim", `${low} to ${high}`),
    line.is_alone && make("span.dim", "one run"),
    legend.names.length > 1 && make("span.name", legend.names[line.setting]),
  );
}
