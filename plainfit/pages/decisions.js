// The page of decisions: choices by mouse or keyboard, kept in the browser, and saved as one table of labels.
const LEAVE_OUT = "_leave_out", NO_LABEL = "_none", JOINER = "|";
const bar = document.querySelector(".choices");
const figures = [...document.querySelectorAll("figure[data-path]")];
const classes = [...document.querySelectorAll("#classes option")].map(option => option.value);
const hasSeveralLabels = bar.dataset.several === "yes";
const figuresOf = new Map(figures.map(figure => [figure.dataset.path, []]));  // the audit may show an image twice
for (const figure of figures) figuresOf.get(figure.dataset.path).push(figure);

const MOST_UNDO_STEPS = 200;
let choices = new Map();  // an image's path to its label, also for images that only an earlier page has shown
let undoSteps = [];  // each holds the earlier choices of the images that it changed
let canStore = true;  // otherwise choices last until the page is closed

// Another tab may have added choices, so the store is read before every change.
function load() {
  const before = choices;
  try {
    const stored = canStore && JSON.parse(localStorage.getItem(bar.dataset.key));
    const isOfThisTask = stored?.classes?.some(name => classes.includes(name));
    if (isOfThisTask) [choices, undoSteps] = [new Map(stored.choices), stored.undoSteps];
  } catch {
    giveUpStoring();
  }
  show([...figuresOf.keys()].filter(path => before.get(path) !== choices.get(path)));
}

function giveUpStoring() {
  canStore = false;
  bar.querySelector(".sandboxed").hidden = false;
}

// `changes` are [path, label] pairs. A label of null takes the choice back.
function apply(changes) {
  for (const [path, label] of changes) {
    if (label === null) choices.delete(path);
    else choices.set(path, label);
  }
  try {
    const stored = {classes, choices: [...choices], undoSteps: undoSteps.slice(-MOST_UNDO_STEPS)};
    localStorage.setItem(bar.dataset.key, JSON.stringify(stored));
  } catch {
    giveUpStoring();
  }
  show(changes.map(([path]) => path));
}

function decide(changes) {
  load();
  undoSteps.push(changes.map(([path]) => [path, choices.get(path) ?? null]));
  apply(changes);
}

function choose(figure, label) {
  decide([[figure.dataset.path, label]]);
}

// What has been typed and not yet entered must not be passed over. Returns whether every box is settled.
function settleBoxes(within) {
  const typed = [...within.querySelectorAll("figure input")].filter(box => box.value.trim());
  const unsettled = typed.filter(box => !commit(box.closest("figure"), box, false));
  unsettled[0]?.focus();
  return !unsettled.length;
}

function confirmRest(section) {
  load();
  if (!settleBoxes(section)) return false;
  const open = [...section.querySelectorAll("figure[data-path]")].filter(figure => !choices.has(figure.dataset.path));
  if (open.length) decide(open.map(figure => [figure.dataset.path, offer(figure, "k").value]));
  return true;
}

function undo() {
  load();
  const last = undoSteps.findLastIndex(step => figuresOf.has(step[0][0]));  // not those of another pile's page
  if (last < 0) return;
  const [earlier] = undoSteps.splice(last, 1);
  apply(earlier);
  figuresOf.get(earlier[0][0])?.[0].focus();
}

function offer(figure, key) {
  return [...figure.querySelectorAll("button")].find(button => button.dataset.key === key);
}

function namesIn(label) {
  return hasSeveralLabels ? label.split(JOINER).map(name => name.trim()).filter(Boolean) : [label];
}

function shownChoices() {
  return [...choices].filter(([path]) => figuresOf.has(path));
}

function show(paths) {
  for (const figure of paths.flatMap(path => figuresOf.get(path) ?? [])) {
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
  bar.querySelector("output").textContent = `${shownChoices().length} of ${figuresOf.size} decided`;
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
  // As in tables/table_cells.py: an apostrophe keeps a spreadsheet from running it, and reading takes that off again.
  const safe = /^(?!-?\d+(\.\d+)?$)'*[\s=+\-@]/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function save() {
  load();
  if (!settleBoxes(document)) return;
  const columns = bar.dataset.columns.split(",");
  const lines = [columns.join(",")];
  for (const [path, label] of shownChoices()) {
    const {split, escaped} = figuresOf.get(path)[0].dataset;
    // In an escaped row of a table without splits, the reader takes the label for percent-encoded too.
    const row = {path, label: escaped && !split ? label.replaceAll("%", "%25") : label, in_split: split, escaped};
    lines.push(columns.map(column => cell(row[column])).join(","));
  }
  if (!canStore) {
    const table = Object.assign(bar.querySelector("textarea"), {hidden: false, value: lines.join("\n") + "\n"});
    table.select();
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
    if (confirmRest(section)) section.nextElementSibling?.querySelector("figure[data-path]")?.focus();
  } else if (key === "o") figure.querySelector("a")?.click();
  else return false;
  return true;
}

// On a keyboard without Latin letters, a key counts by its place.
function keyOf({key, code}) {
  const isForeign = key?.length === 1 && key > "~" && code.startsWith("Key");
  return (isForeign ? code.slice(3) : key)?.toLowerCase();
}

document.addEventListener("keydown", event => {
  const key = keyOf(event), figure = event.target.closest("figure[data-path]");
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

// Leaving a box would enter its text first, and so move or toggle the button that is being pressed.
document.addEventListener("mousedown", event => {
  if (event.target.matches("button") && document.activeElement.matches("input")) event.preventDefault();
});

document.addEventListener("click", ({target, detail}) => {
  const figure = target.closest("figure[data-path]");
  if (!target.matches("button") || (detail > 1 && !target.matches(".undo"))) return;  // a double click counts once
  if (figure) choose(figure, target.getAttribute("aria-pressed") === "true" ? null : target.value);
  else if (target.matches(".rest")) confirmRest(target.closest("section"));
  else if (target.matches(".undo")) undo();
  else save();
});

document.addEventListener("change", ({target}) => {  // a pick from the list, or leaving the box
  if (target.matches("input") && target.dataset.asked === undefined) commit(target.closest("figure"), target, false);
});
document.addEventListener("input", ({target}) => delete target.dataset.asked);
window.addEventListener("storage", load);
load();
