// Draws and describes the frames of a Minigrid episode. Cells are in Minigrid's encoding: type, colour, state.
const COLOURS = ["#ef5350", "#22c58b", "#4f8ff7", "#a970f0", "#f5cd47", "#6b7585"];
const TYPES = ["unseen", "empty", "wall", "floor", "door", "key", "ball", "box", "goal", "lava"];
const COLOUR_NAMES = ["red", "green", "blue", "purple", "yellow", "grey"];
const DIRECTION_VECTORS = [[1, 0], [0, 1], [-1, 0], [0, -1]];
const FLOOR = "#232a35";

// Each shape fills a cell of 100 by 100.
const SQUARE = "M0 0h100v100H0z";
const FRAME = "M6 6h88v88H6z M18 18v64h64V18z";
const SHAPES = {
  wall: SQUARE,
  floor: "M10 10h80v80H10z",
  goal: SQUARE,
  lava: "M0 0h100v100H0z M10 30l20 12 20-12 20 12 20-12v8L70 50 50 38 30 50 10 38z M10 58l20 12 20-12 20 12 20-12v8L70 78 50 66 30 78 10 66z",
  key: "M50 12a19 19 0 1 0 .1 0z M50 23a8 8 0 1 0 .1 0z M45 49.5h10V64h13v8H55v6h13v8H45z",
  ball: "M50 20a30 30 0 1 0 .1 0z",
  box: "M16 16h68v68H16z M25 25v20h50V25z M25 53v22h50V53z",
  agent: "M18 18L86 50 18 82 30 50z",
};
const DOORS = ["M84 0h16v100H84z", `${FRAME} M66 44a6 6 0 1 0 .1 0z`, "M6 6h88v88H6z M50 32a10 10 0 0 0-5 18.6V68h10V50.6A10 10 0 0 0 50 32z"];

function paintShape(canvas, x, y, shape, colour, quarterTurns = 0) {
  const context = canvas.getContext("2d");
  const cell = canvas.width / canvas.dataset.columns;
  context.setTransform(cell / 104, 0, 0, cell / 104, (x + 0.5) * cell, (y + 0.5) * cell);
  context.rotate((quarterTurns * Math.PI) / 2);
  context.translate(-50, -50);
  context.fillStyle = colour;
  context.fill(new Path2D(shape), "evenodd");
}

function paintCell(canvas, x, y, [type, colour, state]) {
  const name = TYPES[type];
  if (name === "unseen") return;
  paintShape(canvas, x, y, SQUARE, FLOOR);
  const shape = name === "door" ? DOORS[state] : SHAPES[name];
  if (shape) paintShape(canvas, x, y, shape, name === "lava" ? "#f5822e" : COLOURS[colour]);
}

function resetCanvas(canvas, columns, rows) {
  const cell = Math.ceil(900 / columns);
  Object.assign(canvas, { width: cell * columns, height: cell * rows }).dataset.columns = columns;
}

function getCells(episode, step) {
  const cells = new Map();
  for (const { changes } of episode.frames.slice(0, step + 1)) {
    for (const change of changes) cells.set(`${change[0]},${change[1]}`, change);
  }
  return cells;
}

export function drawWorld(canvas, episode, step) {
  resetCanvas(canvas, episode.width, episode.height);
  for (const [x, y, ...cell] of getCells(episode, step).values()) paintCell(canvas, x, y, cell);

  // Highlight the visible cells. In its view it stands at the bottom centre, facing up.
  const { position: [x, y], direction, view } = episode.frames[step];
  const size = episode.view_size;
  const [forwardX, forwardY] = DIRECTION_VECTORS[direction];
  for (let index = 0; index < size * size; index++) {
    const [right, ahead] = [Math.floor(index / size) - (size >> 1), size - 1 - (index % size)];
    const seenAt = [x + ahead * forwardX - right * forwardY, y + ahead * forwardY + right * forwardX];
    if (view[3 * index]) paintShape(canvas, ...seenAt, SQUARE, "#ffffff22");
  }
  paintShape(canvas, x, y, SHAPES.agent, COLOURS[0], direction);
}

export function drawView(canvas, { view_size: size, frames }, step) {
  const { view } = frames[step];
  resetCanvas(canvas, size, size);
  for (let index = 0; index < size * size; index++) {
    paintCell(canvas, Math.floor(index / size), index % size, view.slice(3 * index, 3 * index + 3));
  }
  paintShape(canvas, size >> 1, size - 1, SHAPES.agent, COLOURS[0], 3);
}

function getObjectName([type, colour]) {
  const name = TYPES[type] ?? "object";
  return ["door", "key", "ball", "box"].includes(name) ? `${COLOUR_NAMES[colour]} ${name}` : name;
}

// Describes the effect of an action by comparing the frames before and after it.
function describeAction(episode, step) {
  const [before, after] = episode.frames.slice(step - 1, step + 1);
  const frontCell = before.position.map((part, axis) => part + DIRECTION_VECTORS[before.direction][axis]).join();
  const [cellBefore, cellAfter] = [step - 1, step].map((index) => getCells(episode, index).get(frontCell)?.slice(2) ?? []);
  const moved = String(before.position) !== String(after.position);
  const turned = before.direction !== after.direction;
  // Some tasks treat every action after "forward" as a left turn.
  if (turned) return after.direction === (before.direction + 1) % 4 ? "turned right" : "turned left";
  if (moved) return "went forward";
  if (after.carrying && !before.carrying) return `picked up the ${getObjectName(after.carrying)}`;
  if (before.carrying && !after.carrying) return `dropped the ${getObjectName(before.carrying)}`;
  if (after.action === 2) return `was blocked by the ${getObjectName(cellAfter)}`;
  if (after.action === 3) return "tried to pick up, with no effect";
  if (after.action === 4) return "tried to drop, with no effect";
  if (after.action === 6) return "said done";
  if (after.action !== 5) return "stayed as it was";
  if (String(cellBefore) === String(cellAfter)) return "tried to toggle, with no effect";
  return `${TYPES[cellBefore[0]] === "door" && cellAfter[2] ? "closed" : "opened"} the ${getObjectName(cellBefore)}`;
}

export function describe(episode, step) {
  const { carrying } = episode.frames[step];
  const wasCarrying = carrying && (step === 0 || episode.frames[step - 1].carrying);
  return [step ? describeAction(episode, step) : "the start", ...(wasCarrying ? [`carrying the ${getObjectName(carrying)}`] : [])];
}
