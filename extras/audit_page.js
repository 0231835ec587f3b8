// The choices on audit.html: kept in the browser, and saved as one table for train.py --amend.
const LEAVE_OUT = "_leave_out";
const bar = document.querySelector(".choices");
const figures = [...document.querySelectorAll("figure[data-path]")];
const choices = new Map(stored());  // an image's path to its label

function stored() {
  try {
    return JSON.parse(localStorage.getItem(bar.dataset.key)) ?? [];
  } catch {
    return [];  // the browser allows no storage, so choices last until the page is closed
  }
}

function choose(figure, label) {
  if (label === undefined) choices.delete(figure.dataset.path);
  else choices.set(figure.dataset.path, label);
  show();
  try {
    localStorage.setItem(bar.dataset.key, JSON.stringify([...choices]));
  } catch {}
}

function show() {
  for (const figure of figures) {
    const label = choices.get(figure.dataset.path);
    const buttons = [...figure.querySelectorAll("button")];
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === label);
    const isTyped = label !== undefined && !buttons.some(button => button.value === label);
    figure.querySelector("input").value = isTyped ? label : "";
    figure.classList.toggle("decided", label !== undefined);
    figure.classList.toggle("out", label === LEAVE_OUT);
  }
  const images = new Set(figures.map(figure => figure.dataset.path)).size;
  bar.querySelector("output").textContent = `${choices.size} of ${images} decided`;
}

function cell(text) {
  // As in tables.py: an apostrophe keeps a spreadsheet from running it, and reading takes that off again.
  const safe = /^(?!-?\d+(\.\d+)?$)'*[\s=+\-@]/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function save() {
  const figureOf = new Map(figures.map(figure => [figure.dataset.path, figure]));
  const lines = ["path,label,in_split,escaped"];
  for (const [path, label] of choices) {
    const {split, escaped} = figureOf.get(path).dataset;
    lines.push([path, label, split, escaped].map(cell).join(","));
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + lines.join("\r\n") + "\r\n"], {type: "text/csv"}));
  link.download = "corrections.csv";
  link.click();
}

figures.forEach((figure, number) => {
  const box = figure.querySelector("input");
  const step = by => (figures[number + by] ?? figure).focus();
  for (const button of figure.querySelectorAll("button")) {
    const isChosen = () => choices.get(figure.dataset.path) === button.value;
    button.addEventListener("click", () => choose(figure, isChosen() ? undefined : button.value));
  }
  box.addEventListener("change", () => choose(figure, box.value.trim() || undefined));
  figure.addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const button = [...figure.querySelectorAll("button")].find(each => each.dataset.key === event.key.toLowerCase());
    if (event.target === box) {
      if (event.key !== "Enter") return;
      choose(figure, box.value.trim() || undefined);
      step(1);
    } else if (button) {
      choose(figure, button.value);
      step(1);
    } else if (event.key === "c") box.focus();
    else if (event.key === "ArrowRight") step(1);
    else if (event.key === "ArrowLeft") step(-1);
    else return;
    event.preventDefault();
  });
});
bar.querySelector("button").addEventListener("click", save);
show();
