"""Model-written texts that every embedder is measured against, whatever the skills are."""

# Requests that call for no skill. A skill must stand out against them.
_REQUESTS = """
Hello, how are you today?
Thanks, that was helpful.
Yes, go on.
No, that is not what I meant. Try again.
Who are you and what can you do?
Tell me a joke.
What do you think about that?
Can you explain it in simpler terms?
Please make it shorter.
Could you give me a few more examples?
I have a question and I hope that you can help me.
I am looking for some information. Can you find it for me?
Can you recommend something good for me?
Please provide a detailed and comprehensive overview of this topic.
What is the capital of Australia?
Who won the war, and in which year did it end?
Why is the sky blue?
Explain how vaccines train the immune system.
What are the main differences between these two things?
What are the advantages and disadvantages of living in a big city?
How would history have changed if the printing press had never been invented?
Is it ever right to tell a lie? Argue both sides.
How does inflation affect ordinary people?
What is 17 times 23?
Solve the equation 3x + 5 = 20 and show your steps.
A train travels 120 miles in two hours. What is its average speed?
Anna is older than Ben, and Ben is older than Carl. Who is the youngest?
Estimate how many piano tuners work in a large city, step by step.
Convert five miles to kilometres.
Write a short poem about autumn.
Write a story that begins with a knock at the door.
Pretend that you are a pirate and describe your day.
Come up with a funny name for my cat.
Write a birthday message for my grandmother.
Write a polite email to say that I will be late.
Suggest a title for the following text.
Rewrite this sentence so that it sounds more formal.
Correct the spelling and grammar in this paragraph.
Summarize the following passage in one sentence.
Translate this phrase into French.
What does this word mean? Give a synonym and use it in a sentence.
Decide whether the given sentence is positive or negative.
Sort the items of this list into categories.
Extract the names and dates from the text below and put them in a table.
Answer the question based on the given paragraph.
Give me a list of ten ideas.
Write a Python function that reverses a string.
Why does my program crash with this error?
Fix the bug in this function.
Rename this variable and tidy up the imports.
How do I install this package on my laptop?
Write a query that counts the rows in a table.
The test fails on my machine but I do not know why.
What does this command do?
What time is it?
Set an alarm for seven tomorrow morning.
Remind me to call my mother.
Turn the volume down.
What is on my calendar for Friday?
Add milk to my shopping list.
Book a room and order lunch for the team.
I forgot my password and cannot get into my account.
How much money is in my bank account?
Where is my order?
My car will not start.
What should I cook for dinner?
How do I get a stain out of a shirt?
How can I sleep better and feel less stressed?
I had an argument with a friend. What should I say?
What is a good hobby to take up at the weekend?
How can I get better at managing my time?
What is your favourite film?
"""
ORDINARY = tuple(_REQUESTS.strip().splitlines())

# Descriptions with a request that fits each. How near a model puts these pairs gives its scale.
RELATED = (
    ("Plan meals and find recipes", "What can I make with eggs and spinach?"),
    ("Review source code for defects", "Look over my pull request"),
    ("Book flights and hotels", "I need to get to Lisbon next week and stay two nights"),
    ("Explain contracts and legal terms", "What does the indemnity clause commit us to?"),
    ("Design a workout programme", "How should I train for my first marathon?"),
    ("Analyse spreadsheets and draw charts", "Plot monthly sales from this CSV"),
    ("Answer customer complaints", "A buyer is angry about a late refund, draft a reply"),
    ("Prepare for job interviews", "What will the hiring manager ask me?"),
    ("Investigate production outages", "The site has been down since the last deploy"),
    ("Advise on saving and investing", "Should I put my bonus in an index fund?"),
    ("Care for garden plants", "The leaves of my tomatoes are turning yellow"),
    ("Write marketing copy", "Give me a slogan for our new running shoe"),
)
