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
let typingIn = null;  // the box whose keystrokes make the last of those steps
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
  typingIn = null;
  undoSteps.push(changes.map(([path]) => [path, choices.get(path) ?? null]));
  apply(changes);
}

function choose(figure, label) {
  decide([[figure.dataset.path, label]]);
}

function confirmRest(section) {
  load();
  const open = [...section.querySelectorAll("figure[data-path]")].filter(figure => !choices.has(figure.dataset.path));
  if (open.length) decide(open.map(figure => [figure.dataset.path, offer(figure, "k").value]));
}

function undo() {
  load();
  typingIn = null;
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
    if (box !== typingIn) box.value = isTyped ? label || NO_LABEL : "";
    box.classList.toggle("new", isTyped && namesIn(label).some(name => !classes.includes(name)));
    figure.querySelector(".hint").textContent = box.classList.contains("new") ? "A new class" : "";
    figure.classList.toggle("decided", label !== undefined);
    figure.classList.toggle("out", label === LEAVE_OUT);
  }
  bar.querySelector("output").textContent = `${shownChoices().length} of ${figuresOf.size} decided`;
  bar.querySelector("textarea").value = canStore ? "" : tableLines().join("\n") + "\n";
}

// What a box shows is the decision, in the spelling of the classes. An empty box is none.
function takeTyped(box) {
  const path = box.closest("figure").dataset.path;
  load();
  const known = [...classes, ...[...choices].flatMap(([other, label]) => other === path ? [] : namesIn(label))];
  const simple = name => name.normalize().toLowerCase();
  const spelt = name => known.includes(name) ? name : known.find(other => simple(other) === simple(name)) ?? name;
  const names = namesIn(box.value.trim()).filter(name => !hasSeveralLabels || name !== NO_LABEL).map(spelt);
  if (box !== typingIn) undoSteps.push([[path, choices.get(path) ?? null]]);
  typingIn = box;
  apply([[path, box.value.trim() ? names.join(JOINER) : null]]);
}

function cell(text) {
  // As in tables/table_cells.py: an apostrophe keeps a spreadsheet from running it, and reading takes that off again.
  const safe = /^(?!-?\d+(\.\d+)?$)'*[\s=+\-@]/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function tableLines() {
  const columns = bar.dataset.columns.split(",");
  const lines = [columns.join(",")];
  for (const [path, label] of shownChoices()) {
    const {split, escaped} = figuresOf.get(path)[0].dataset;
    // In an escaped row of a table without splits, the reader takes the label for percent-encoded too.
    const row = {path, label: escaped && !split ? label.replaceAll("%", "%25") : label, in_split: split, escaped};
    lines.push(columns.map(column => cell(row[column])).join(","));
  }
  return lines;
}

function save() {
  load();
  const lines = tableLines();
  if (!canStore) Object.assign(bar.querySelector("textarea"), {hidden: false}).select();
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + lines.join("\r\n") + "\r\n"], {type: "text/csv"}));
  link.download = bar.dataset.file;
  link.click();
}

// These return whether they have dealt with the key.

function keyInBox(figure, key, step) {
  if (key === "enter") step();
  else if (key === "escape") {
    if (typingIn) undo();
    figure.focus();
  } else return false;
  return true;
}

function keyOnImage(figure, key, step) {
  const box = figure.querySelector("input"), section = figure.closest("section");
  if (offer(figure, key)) {
    choose(figure, offer(figure, key).value);
    step();
  } else if (key === "c") {
    box.focus();
    if (hasSeveralLabels) {
      box.value = (choices.get(figure.dataset.path) ?? offer(figure, "k").value) || NO_LABEL;
      takeTyped(box);
    } else box.select();
  } else if (key === "a" && section.querySelector(".rest")) {
    confirmRest(section);
    [...section.querySelectorAll("figure[data-path]")].at(-1).focus();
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
  const beside = by => figures[figures.indexOf(figure) + by] ?? figure;
  // Only an arrow leaves a class, so that A never confirms one that the user has not gone to.
  const isFenced = () => figure.closest("section").querySelector(".rest") && !figure.closest("section").contains(beside(1));
  const step = () => (isFenced() ? figure : beside(1)).focus();
  if (event.altKey || event.isComposing) return;
  if (figure && !inBox && !hasControl && ["arrowleft", "arrowright"].includes(key)) {
    beside(key === "arrowleft" ? -1 : 1).focus();
  } else if (event.repeat) {  // a held key decides nothing further, and types nothing into the box that it has opened
    if (key?.length !== 1) return;
  } else if (hasControl && key === "s") save();
  else if (!inBox && key === (hasControl ? "z" : "u")) undo();
  else if (hasControl || !figure || !(inBox ? keyInBox : keyOnImage)(figure, key, step)) return;
  event.preventDefault();
});

let wasTyping = false;  // in the image whose button is pressed: then that click chooses, and takes nothing back
document.addEventListener("mousedown", ({target}) => wasTyping = Boolean(typingIn?.closest("figure").contains(target)));

document.addEventListener("click", ({target, detail}) => {
  const figure = target.closest("figure[data-path]");
  if (!target.matches("button") || (detail > 1 && !target.matches(".undo"))) return;  // a double click counts once
  if (figure) choose(figure, target.getAttribute("aria-pressed") === "true" && !wasTyping ? null : target.value);
  else if (target.matches(".rest")) confirmRest(target.closest("section"));
  else if (target.matches(".undo")) undo();
  else save();
});

document.addEventListener("input", ({target}) => target.matches("figure input") && takeTyped(target));
document.addEventListener("focusout", ({target}) => {
  if (target !== typingIn) return;
  typingIn = null;
  show([target.closest("figure").dataset.path]);
});
window.addEventListener("storage", load);
load();
