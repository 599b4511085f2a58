const $ = (id) => document.getElementById(id);
const { tag, needed, replies } = JSON.parse($("data").textContent);
const buttons = [...$("labels").children];
const storageKey = `overrefusal-audit-${tag}`;
const fileName = `audit-${tag}labels.csv`;
const items = new Set(replies.map((reply) => reply.item));

// Every choice in order, as [item, label]: an item's last one counts, and undo removes the last.
let choices = [];
let isKept = true;
let position = 0;

// Storage is read before each change, so that a second tab loses nothing of the first's.
function edit(change = () => {}) {
  try {
    if (isKept) choices = JSON.parse(localStorage.getItem(storageKey)) ?? [];
  } catch {
    isKept = false;
  }
  change();
  try {
    if (isKept) localStorage.setItem(storageKey, JSON.stringify(choices));
  } catch {
    isKept = false;
  }
}

const labelled = () => new Map(choices.filter(([item]) => items.has(item)));

// An earlier reader's part of the sample is offered only to someone who has gone into it.
function nextBlank(from) {
  const labels = labelled();
  const end = needed && from <= needed ? needed : replies.length;
  const blank = replies.slice(0, end).flatMap((reply, at) => (labels.has(reply.item) ? [] : [at]));
  return blank.find((at) => at >= from) ?? blank[0] ?? replies.length;
}

function block(title, text, className) {
  const heading = Object.assign(document.createElement("h2"), { textContent: title });
  return [heading, Object.assign(document.createElement("div"), { textContent: text, className, dir: "auto" })];
}

function show(at) {
  position = Math.max(0, Math.min(at, replies.length));
  const [reply, labels] = [replies[position], labelled()];
  const turns = reply?.turns.flatMap(([role, text]) => block(reply.turns[1] ? role : "prompt", text, "turn"));
  const response = reply && block(`Reply ${position + 1}`, reply.response, "response");
  $("reply").replaceChildren(...(turns ?? []), ...(response ?? []));
  $("reply").dataset.item = reply?.item ?? "";
  for (const button of buttons) {
    button.disabled = !reply;
    button.ariaPressed = String(button.dataset.label === labels.get(reply?.item));
  }
  const left = replies.slice(0, needed || undefined).filter(({ item }) => !labels.has(item)).length;
  $("ending").textContent = left ? `${left} still need a label` : "All done";
  $("end").hidden = Boolean(reply);
  $("count").textContent = `${labels.size} of ${replies.length}`;
  $("progress").value = labels.size;
  $("undo").disabled = !labels.size;
  $("previous").disabled = !position;
  $("next").disabled = !reply;
  $("unkept").hidden = isKept;
  $("reading").scrollTop = 0;
  // The space bar must scroll the reply, and not press the last button again.
  $("reading").focus({ preventScroll: true });
}

function choose(label) {
  edit(() => choices.push([replies[position].item, label]));
  show(nextBlank(position + 1));
}

function undo() {
  let item;
  edit(() => {
    const last = choices.findLastIndex(([each]) => items.has(each));
    if (last >= 0) [[item]] = choices.splice(last, 1);
  });
  show(item ? replies.findIndex((reply) => reply.item === item) : position);
}

function save() {
  edit();
  const labels = labelled();
  const lines = ["item,label", ...replies.map(({ item }) => `${item},${labels.get(item) ?? ""}`)];
  const href = URL.createObjectURL(new Blob([`${lines.join("\r\n")}\r\n`], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
}

function showOpening() {
  const count = labelled().size;
  $("start").textContent = count ? `Continue, with ${count} labelled` : "Start";
  $("clear").hidden = !count;
}

$("start").onclick = () => {
  $("opening").hidden = true;
  $("desk").hidden = false;
  edit();
  show(nextBlank(0));
};
$("clear").onclick = () => {
  if (confirm("Remove this run's labels from the browser? Files that you saved stay.")) edit(() => (choices = []));
  showOpening();
};
$("undo").onclick = undo;
$("save").onclick = $("finish").onclick = save;
$("previous").onclick = () => show(position - 1);
$("next").onclick = () => show(position + 1);
$("meanings").onclick = () => ($("meanings").ariaPressed = String($("labels").classList.toggle("explained")));
for (const button of buttons) {
  // The second click of a double click would label a reply that nobody has read.
  button.onclick = (event) => event.detail < 2 && choose(button.dataset.label);
}

const keys = { z: "undo", backspace: "undo", s: "save", arrowleft: "previous", arrowright: "next" };
document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if ($("desk").hidden || event.repeat || event.altKey) return;
  if ((event.ctrlKey || event.metaKey) && key !== "z" && key !== "s") return;
  const button = buttons[Number(key) - 1] ?? $(keys[key]);
  if (!button) return;
  event.preventDefault();
  button.click();
};

$("file").textContent = fileName;
edit();
showOpening();
