// The page of decisions: choices by mouse or keyboard, kept in the browser, and saved as one table of labels.
const LEAVE_OUT = "_leave_out", NO_LABEL = "_none", JOINER = "|";
const bar = document.querySelector(".choices");
const figures = [...document.querySelectorAll("figure[data-path]")];
const classes = [...document.querySelectorAll("#classes option")].map(option => option.value);
const hasSeveralLabels = bar.dataset.several === "yes";
const figuresOf = new Map(figures.map(figure => [figure.dataset.path, []]));  // the audit may show an image twice
for (const figure of figures) figuresOf.get(figure.dataset.path).push(figure);

let choices = new Map();  // an image's path to its label
let canStore = true;  // otherwise choices last until the page is closed
const undoSteps = [];  // each holds the earlier choices of the images that it changed

// Another tab may have added choices, so the store is read before every change.
function load() {
  const before = choices;
  try {
    if (canStore) choices = new Map(JSON.parse(localStorage.getItem(bar.dataset.key)) ?? []);
  } catch {
    canStore = false;
  }
  show([...figuresOf.keys()].filter(path => before.get(path) !== choices.get(path)));
}

// `changes` are [path, label] pairs. A label of undefined takes the choice back.
function apply(changes) {
  load();
  const earlier = changes.map(([path]) => [path, choices.get(path)]);
  for (const [path, label] of changes) {
    if (label === undefined) choices.delete(path);
    else choices.set(path, label);
  }
  try {
    localStorage.setItem(bar.dataset.key, JSON.stringify([...choices]));
  } catch {
    canStore = false;
  }
  show(changes.map(([path]) => path));
  return earlier;
}

function choose(figure, label) {
  undoSteps.push(apply([[figure.dataset.path, label]]));
}

function confirmRest(section) {
  load();
  const open = [...section.querySelectorAll("figure[data-path]")].filter(figure => !choices.has(figure.dataset.path));
  if (open.length) undoSteps.push(apply(open.map(figure => [figure.dataset.path, offer(figure, "k").value])));
}

function undo() {
  const earlier = undoSteps.pop();
  if (!earlier) return;
  apply(earlier);
  figuresOf.get(earlier[0][0])[0].focus();
}

function offer(figure, key) {
  return [...figure.querySelectorAll("button")].find(button => button.dataset.key === key);
}

function namesIn(label) {
  return hasSeveralLabels ? label.split(JOINER).map(name => name.trim()).filter(Boolean) : [label];
}

function show(paths) {
  for (const figure of paths.flatMap(path => figuresOf.get(path))) {
    const label = choices.get(figure.dataset.path), box = figure.querySelector("input");
    const buttons = [...figure.querySelectorAll("button")];
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === label);
    const isTyped = label !== undefined && !buttons.some(button => button.value === label);
    box.value = isTyped ? label || NO_LABEL : "";
    box.classList.toggle("new", isTyped && namesIn(label).some(name => !classes.includes(name)));
    figure.querySelector(".hint").textContent = box.classList.contains("new") ? "A new class" : "";
    delete box.dataset.asked;
    figure.classList.toggle("decided", label !== undefined);
    figure.classList.toggle("out", label === LEAVE_OUT);
  }
  bar.querySelector("output").textContent = `${choices.size} of ${figuresOf.size} decided`;
}

// What is typed in a box, in the spelling of the classes, and those of its names that are no class yet.
function typedLabel(box) {
  const known = [...classes, ...[...choices.values()].flatMap(namesIn)];
  const simple = name => name.normalize().toLowerCase();
  const spelt = name => known.includes(name) ? name : known.find(other => simple(other) === simple(name)) ?? name;
  const names = namesIn(box.value.trim()).filter(name => !hasSeveralLabels || name !== NO_LABEL).map(spelt);
  return {label: names.join(JOINER), unknown: names.filter(name => !known.includes(name))};
}

// Half a name must not become a class, so a new one takes a second Enter. Returns whether the image is decided.
function commit(figure, box, mayAdd) {
  if (!box.value.trim()) {
    show([figure.dataset.path]);
    return false;
  }
  const {label, unknown} = typedLabel(box);
  if (unknown.length && !(mayAdd && box.dataset.asked === label)) {
    box.dataset.asked = label;
    box.classList.add("new");
    figure.querySelector(".hint").textContent = `Not saved: there is no class "${unknown[0]}". Enter adds it.`;
    return false;
  }
  if (label !== choices.get(figure.dataset.path)) choose(figure, label);
  show([figure.dataset.path]);
  return true;
}

function cell(text) {
  // As in tables/writing.py: an apostrophe keeps a spreadsheet from running it, and reading takes that off again.
  const safe = /^(?!-?\d+(\.\d+)?$)'*[\s=+\-@]/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function save() {
  load();
  const columns = bar.dataset.columns.split(",");
  const lines = [columns.join(",")];
  for (const [path, label] of choices) {
    const {split, escaped} = figuresOf.get(path)[0].dataset;
    // In an escaped row of a table without splits, the reader takes the label for percent-encoded too.
    const row = {path, label: escaped && !split ? label.replaceAll("%", "%25") : label, in_split: split, escaped};
    lines.push(columns.map(column => cell(row[column])).join(","));
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + lines.join("\r\n") + "\r\n"], {type: "text/csv"}));
  link.download = bar.dataset.file;
  link.click();
}

// These return whether they have dealt with the key.

function keyInBox(figure, key, step) {
  const box = figure.querySelector("input");
  if (key === "enter") {
    if (commit(figure, box, true)) step(1);
  } else if (key === "escape") {
    show([figure.dataset.path]);
    figure.focus();
  } else return false;
  return true;
}

function keyOnImage(figure, key, step) {
  const box = figure.querySelector("input"), section = figure.closest("section");
  if (offer(figure, key)) {
    choose(figure, offer(figure, key).value);
    step(1);
  } else if (key === "c") {
    if (hasSeveralLabels) box.value = choices.get(figure.dataset.path) ?? offer(figure, "k").value;
    box.focus();
    if (!hasSeveralLabels) box.select();
  } else if (key === "a" && section.querySelector(".rest")) {
    confirmRest(section);
    section.nextElementSibling?.querySelector("figure[data-path]")?.focus();
  } else if (key === "o") figure.querySelector("a")?.click();
  else return false;
  return true;
}

document.addEventListener("keydown", event => {
  const key = event.key?.toLowerCase(), figure = event.target.closest("figure[data-path]");
  const inBox = event.target.matches("input"), hasControl = event.ctrlKey || event.metaKey;
  const step = by => (figures[figures.indexOf(figure) + by] ?? figure).focus();
  if (event.altKey || event.isComposing) return;
  if (figure && !inBox && !hasControl && ["arrowleft", "arrowright"].includes(key)) step(key === "arrowleft" ? -1 : 1);
  else if (event.repeat) {  // a held key decides nothing further, and types nothing into the box that it has opened
    if (key?.length !== 1) return;
  } else if (hasControl && key === "s") save();
  else if (!inBox && key === (hasControl ? "z" : "u")) undo();
  else if (hasControl || !figure || !(inBox ? keyInBox : keyOnImage)(figure, key, step)) return;
  event.preventDefault();
});

document.addEventListener("click", ({target}) => {
  const figure = target.closest("figure[data-path]");
  if (!target.matches("button")) return;
  if (figure) choose(figure, target.getAttribute("aria-pressed") === "true" ? undefined : target.value);
  else if (target.matches(".rest")) confirmRest(target.closest("section"));
  else if (target.matches(".undo")) undo();
  else save();
});

document.addEventListener("change", ({target}) => {  // a pick from the list, or leaving the box
  if (target.dataset.asked === undefined) commit(target.closest("figure"), target, false);
});
document.addEventListener("input", ({target}) => delete target.dataset.asked);
window.addEventListener("storage", load);
load();
