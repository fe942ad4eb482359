// What all parts of the page use. Data reaches the document only as text nodes.

const byId = (id) => document.getElementById(id);
const dataOf = (id) => JSON.parse(byId(id).textContent);

/** `name` is a tag with optional classes, as in "p.dim". Strings among the children become text. */
function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** A fold whose content is built when it is first opened. */
function fold(name, summary, content, isOpen = false) {
  const details = make(name, make("summary", summary));
  let isBuilt = false;
  const build = () => {
    if (!isBuilt) details.append(content());
    isBuilt = true;
  };
  details.addEventListener("toggle", build);
  details.open = isOpen;
  if (isOpen) build();
  return details;
}

const whole = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 4,
});

function number(value, unit, digits = 3) {
  if (value == null) return "-";
  if (unit === "percent") return `${number(100 * value, "number", digits)}%`;
  if (unit === "seconds") return `${number(value, "number", digits)}s`;
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  if (size >= 1e4 && digits <= 4) return compact.format(value);
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

/** The classes that give a setting its colour, and after ten its dashes. */
const looks = (position) => `c${position % 10}.d${Math.floor(position / 10) % 3}`;
const swatch = (position) => make(`span.swatch.${looks(position)}`);
