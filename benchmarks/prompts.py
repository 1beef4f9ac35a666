"""The prompts for drafts and for the server."""

MIXED = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me a simple recipe for pancakes.",
    "Write a short story about a lighthouse keeper.",
    "A train travels 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write an email to my landlord about a leaking tap.",
    "What were the main causes of the First World War?",
    "Explain the difference between TCP and UDP.",
]
QUOTING = [
    "Correct the spelling and return the whole text:\n\nThe comittee met on Tuesday to discuss the "
    "new libary building. Several members said that the origional plan was too expensive, and "
    "asked the architect to prepare a smaller version before the end of the month. The next "
    "meeting will be held in the town hall.",
    "Rename the variable total to amount in this function:\n\n```python\ndef price(items, tax):\n"
    "    total = 0\n    for item in items:\n        total += item.cost * item.count\n"
    "    if total > 100:\n        total = total * 0.9\n    return round(total * (1 + tax), 2)\n```",
    "Extract the name, address, order number and problem as JSON:\n\nHello, my name is Maria "
    "Gonzalez and I live at 42 Harbour Street, Wellington. My order 88213-A arrived yesterday, but "
    "the glass lid of the saucepan was cracked and one of the handles was missing.",
    "Copy out the sentences that mention a date:\n\nThe bridge was opened on 3 May 1932 by the "
    "mayor of the city. It is made of steel and carries four lanes. A storm closed it for repairs "
    "from 12 January 1987 until the following spring. Cyclists use the eastern side. New lights "
    "were switched on for the first time on 1 December 2015.",
]
